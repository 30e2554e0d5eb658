"""Position biases, segments and rotary settings. `make parity` compares them with transformers."""

import json
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka
from keras_attention._core import scores
from tests import reference
from tests.helpers import (
    BATCH,
    KEYS,
    QUERIES,
    WIDTH,
    assert_close,
    built,
    in_mode,
    normal,
    padding,
    randomize,
    sequences,
    with_gradients,
)

every_mode = pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
IDS = np.array([[0, 0, 0, 1, 1, 2, 2], [5, -1, 5, -1, 9, 5, 9], [3] * 7])


@keras.saving.register_keras_serializable(package="tests")
class Nearby(ka.PositionBias):
    """A user's own: an argument, a weight made in `build`, a sublayer, and keys that it hides."""

    def __init__(self, reach, **kwargs):
        super().__init__(**kwargs)
        self.reach, self.dense = reach, layers.Dense(1, "tanh", use_bias=False)

    def build(self, input_shape):
        self.slope = self.add_weight(shape=(), initializer="ones")

    def bias(self, query_positions, key_positions):
        distance = ops.cast(query_positions - key_positions, "float32")
        bias = self.slope * self.dense(distance[..., None])[..., 0]
        return ops.where(ops.abs(distance) <= self.reach, bias, -math.inf)


@every_mode
@pytest.mark.parametrize("name", ["multi_head_options", "bahdanau", "custom"])
@pytest.mark.sweep(every=2)
def test_a_bias_of_one_s_own_and_segments_equal_their_matrices(name, mode, small_tiles):
    common = {"dropout": 0.2, "seed": 1}
    bias, offset = Nearby(2), np.array([0, 2, 40])  # the last row has nothing to read
    layer = built(name, position_bias=bias, implementation="tiled", **common)
    dense = built(name, implementation="plain", **common)
    own = [w for w in layer.weights if all(w is not other for other in bias.weights)]
    dense.set_weights([w.numpy() for w in own])
    ids, at = (IDS[:, :QUERIES], IDS), np.arange(QUERIES)[:, None] + offset[:, None, None, None]
    given = {"query_offset": offset, "value_mask": padding([7, 6, 7], KEYS), "training": True}

    def by_matrices(query, value):
        matrix = bias(at.astype("int32"), np.arange(KEYS, dtype="int32"))
        mask = ids[0][:, :, None] == ids[1][:, None]
        return dense(query, value, attention_bias=matrix, attention_mask=mask, **given)

    def run(query, value, *ids):
        def call(*inputs):
            return layer(*inputs, segment_ids=ids, **given)

        return with_gradients(call, [query, value], [*own, *bias.weights])

    signature = [tf.TensorSpec((None, None, WIDTH))] * 2 + [
        tf.TensorSpec((None, None), "int64")
    ] * 2
    expected = with_gradients(by_matrices, sequences(), [*dense.weights, *bias.weights])
    assert all(np.any(x) for x in expected[-2:])
    assert_close(in_mode(mode, run, signature)(*sequences(), *ids), expected, 1e-4)
    assert small_tiles


@pytest.mark.parametrize("name", ["dot", "luong", "multi_head"])
def test_packed_documents_equal_each_alone(name, small_tiles):
    heads = 2 if name == "multi_head" else 1
    layer = built(name, position_bias=ka.RelativeBias(heads, 8, 5), implementation="tiled")
    x, ids = normal(1, KEYS, WIDTH), IDS[:1] * 2**32  # which int32 could not tell apart
    parts = [layer(part, part, use_causal_mask=True) for part in np.split(x, [3, 5], axis=1)]
    given = {"use_causal_mask": True, "segment_ids": ids}
    assert_close(layer(x, x, **given), np.concatenate(parts, axis=1))
    assert_close(layer(x, x, **given, return_attention_scores=True)[0], layer(x, x, **given))
    last = layer.attend(x[:, 6], layer.prepare(x), segment_ids=(ids[:, 6], ids), query_offset=6)
    assert_close(last, parts[-1][:, -1])


@pytest.mark.parametrize(
    ("position_bias", "given", "tiles"),
    [
        (None, {}, 8),  # where nothing can be hidden, they are twice as wide
        (None, {"value_mask": padding([16], 16)}, 16),
        (None, {"value_mask": padding([5], 16)}, 8),
        (None, {"query_mask": padding([3], 16), "value_mask": padding([5], 16)}, 2),
        (None, {"segment_ids": np.arange(16)[None] // 8}, 8),
        (None, {"segment_ids": np.array([[0, 9, 0, 9, 1, 8, 1, 8, 2, 7, 2, 7, 3, 6, 3, 6]])}, 4),
        (None, {"attention_bias": np.where(np.eye(16), 0, -np.inf)[None]}, 4),
        (lambda: Nearby(1), {}, 10),
    ],
)
@pytest.mark.sweep
def test_tiles_that_nothing_can_read_cost_no_products(position_bias, given, tiles, monkeypatch):
    count, score = tf.Variable(0, trainable=False), scores.DotProduct.__call__

    class Counted(scores.DotProduct):  # a new class, so that no traced kernel is used again
        TILE = (4, 4, 1)

        def __call__(self, query, key):
            count.assign_add(1)
            return score(self, query, key)

    monkeypatch.setattr("keras_attention._base.attention_base.DotProduct", Counted)
    layer = ka.ScaledDotProductAttention(
        position_bias=position_bias and position_bias(), implementation="tiled"
    )
    with_gradients(lambda x: layer(x, x, **given), [normal(1, 16, 3)])
    assert count == 2 * tiles  # forward and backward


@pytest.mark.parametrize("heads", [1, 3, 6, 8, 12])
def test_alibi_s_slopes(heads):
    assert_close(ka.ALiBi(heads).slopes, np.array(reference.slopes(heads)), 1e-12)


@pytest.mark.parametrize(
    "settings", [(32, 128, True), (32, 128, False), (7, 9, True), (2, 2, False)]
)
def test_relative_buckets(settings):
    bias = ka.RelativeBias(1, *settings)
    bias.set_weights([np.arange(settings[0])[:, None]])
    keys = np.array([*range(300), 2**31 - 1], "int32")
    found = bias(np.full((1, 1, 1, 1), 150, "int32"), keys[None, None, None])
    assert found.numpy().ravel().tolist() == [reference.bucket(j - 150, bias) for j in keys]


def returning(function):
    return type("Own", (ka.PositionBias,), {"bias": lambda _, q, k: function(q - k)})()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ka.ALiBi(3), "attention has 4 heads"),
        (lambda: [ka.ALiBi(4), ka.RelativeBias(2)], "attention has 4 heads"),
        (lambda: returning(lambda d: ops.cast(d, "float32")[..., None]), "must broadcast"),
        (lambda: returning(lambda d: ops.cast(ops.swapaxes(d, 2, 3), "float32")), "must broadcast"),
        (lambda: returning(lambda d: d > 0), "ops.where"),
        (lambda: np.zeros((1, 4, 5, 5)), "attention_bias"),
        (lambda: ka.RelativeBias(4, 32, max_distance=8), "max_distance"),
    ],
)
def test_a_wrong_bias_is_refused_when_the_layer_is_built(make, message):
    with pytest.raises(ValueError, match=message):
        ka.MultiHeadAttention(4, 2, position_bias=make()).build((None, None, 8), (None, None, 8))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (IDS, "a pair of the shapes"),
        ((IDS, IDS), "a pair of the shapes"),
        ((IDS[:2, :QUERIES], IDS[:2]), "a pair of the shapes"),
        ((IDS[:, :QUERIES] * 1.0, IDS), "integers"),
    ],
)
def test_wrong_segments_are_refused(ids, message):
    with pytest.raises(ValueError, match=message):
        built("dot")(*sequences(), segment_ids=ids)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"rotary": ka.Rotary(), "rotary_base": 10.0}, "rotary_base"),
        (lambda: {"rotary": 10_000.0}, "be a `Rotary`"),
        (lambda: {"rotary": ka.Rotary(width=3)}, "even"),
        (lambda: {"rotary": ka.Rotary(width=10)}, "at most 8"),
        (lambda: ka.Rotary(scaling={"rope_type": "dynamic", "factor": 2}), "rope_type"),
        (lambda: ka.Rotary(scaling={"rope_type": "llama3", "factor": 2}), "low_freq_factor"),
        (lambda: ka.Rotary(scaling={"type": "linear", "factor": 2, "fctr": 1}), "beyond them"),
        (lambda: ka.Rotary(scaling={"type": "linear", "factor": 0}), "positive"),
        (lambda: ka.Rotary(5.0, scaling={"rope_type": "default", "rope_theta": 7}), "left out"),
    ],
)
def test_wrong_rotary_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        ka.MultiHeadAttention(2, 8, **make())


def test_rotary_base_is_short_for_a_rotary_and_scaling_is_saved():
    inputs = sequences()
    short = built("multi_head_options")
    assert_close(
        built("multi_head_options", rotary_base=None, rotary=ka.Rotary(100.0))(*inputs),
        short(*inputs),
        0,
    )
    slow = ka.Rotary(scaling={"rope_type": "linear", "factor": 3, "rope_theta": 100.0})
    layer = built("multi_head_options", rotary_base=None, rotary=slow, sliding_window=None)
    twin = ka.MultiHeadAttention.from_config(json.loads(json.dumps(layer.get_config())))
    twin.build(*(x.shape for x in inputs))
    query, key = inputs
    # At a third of the pace, positions 3 and 6 are as 1 and 2 were.
    expected = short.score(query[:, :4:3], key[:, ::3])
    assert_close(randomize(twin).score(query, key)[:, :, :4:3, ::3], expected)


def test_a_shared_bias_stays_one_in_a_saved_model(tmp_path):
    x, ids = keras.Input((None, WIDTH)), keras.Input((None,), dtype="int32")
    relative, own = ka.RelativeBias(2), Nearby(40)
    first = ka.MultiHeadAttention(
        2, 4, position_bias=relative, implementation="plain", name="first"
    )
    second = ka.MultiHeadAttention(
        2, 4, position_bias=[own, relative], implementation="tiled", name="second"
    )
    y = second(first(x, x, segment_ids=ids), x, segment_ids=(ids, ids), use_causal_mask=True)
    model = randomize(keras.Model([x, ids], y))
    assert first.weights[-1] is relative.table
    batch = [normal(BATCH, 300, WIDTH), np.arange(900, dtype="int32").reshape(BATCH, -1) // 70]

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.get_layer("first").position_bias is loaded.get_layer("second").position_bias[1]
    assert len(loaded.weights) == len(model.weights) == 19
    assert_close(loaded(batch), model(batch), 0)

    model.export(tmp_path / "saved", verbose=False)
    saved = tf.saved_model.load(tmp_path / "saved")  # `serve` alone does not keep the variables
    assert_close(saved.serve(batch), model(batch), 1e-4)
