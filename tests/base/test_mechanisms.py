"""A mechanism of one's own is three projections and a score, and gets all the rest."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka
from tests.base.mechanisms import HEADS, Distances, SharedKeys, by_formula
from tests.helpers import (
    BATCH,
    KEYS,
    QUERIES,
    WIDTH,
    assert_close,
    in_mode,
    padding,
    randomize,
    sequences,
    with_gradients,
)

both = pytest.mark.parametrize("kind", [SharedKeys, Distances])


def built(kind, **options):
    layer = kind(**options)
    layer.build((None, None, WIDTH), (None, None, WIDTH))
    return randomize(layer)


@both
def test_it_equals_its_formula_whatever_the_padding_holds(kind):
    layer, (query, value), real = built(kind), sequences(), padding([7, 4, 1], KEYS)
    allowed = real[:, None, None] & np.tri(QUERIES, KEYS, dtype=bool)
    expected = by_formula(layer, query, value, allowed)
    value[~real] = np.nan
    options = {"use_causal_mask": True, "return_attention_scores": True}
    assert_close(layer(query, value, value_mask=real, **options), expected, 1e-4)
    prepared = layer.prepare(value, mask=real)
    assert prepared.value is layer.init_cache(BATCH, 9).value is None
    assert_close(layer.attend(query, prepared, **options), expected, 1e-4)
    assert layer.score(query, value).shape == (BATCH, HEADS, QUERIES, KEYS)


@both
@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_it_takes_the_tiled_path(kind, mode, small_tiles):
    def results(layer):
        return lambda *x: with_gradients(layer, x, layer.trainable_weights)

    tiled, plain = (results(built(kind, implementation=x)) for x in ("tiled", "plain"))
    signature = [tf.TensorSpec((None, None, WIDTH))] * 2
    assert_close(in_mode(mode, tiled, signature)(*sequences()), plain(*sequences()), 1e-4)
    assert len(small_tiles) == 1


@both
def test_its_shapes_are_inferred_and_it_saves_shows_maps_and_decodes(kind, tmp_path):
    inputs, batch = [keras.Input((None, WIDTH)) for _ in range(2)], list(sequences())
    layer, rnn = kind(name="mine"), ka.AttentionRNN(layers.GRUCell(3), kind(width=2), name="rnn")
    model = randomize(keras.Model(inputs, [layer(*inputs), rnn(*inputs)]))
    assert [x.shape for x in model.outputs] == [(None, None, 5), (None, None, 3 + 2)]
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(batch), model(batch), 0)
    output, weights = by_formula(layer, *batch, True)
    assert_close(ka.inspection.attention_maps(model, batch)["mine"], weights)

    effects = ka.inspection.head_effects(model, batch, lambda outputs: outputs[0])["mine"]
    assert_close(-effects.sum(axis=0), output - layer.to_output.bias.numpy(), 1e-4)


def test_by_default_the_features_are_divided_among_the_heads():
    x = sequences()[0][..., :8]
    heads = x.reshape(BATCH, QUERIES, 2, 4)
    expected = keras.ops.dot_product_attention(heads, heads, heads)
    layer = ka.AttentionBase.from_config(ka.AttentionBase(num_heads=2, scale=True).get_config())
    assert_close(layer(x, x), ops.reshape(expected, x.shape))
    single = ka.AttentionBase(num_heads=1, heads_axis=False)
    single = ka.AttentionBase.from_config(single.get_config())
    assert single(x, x, return_attention_scores=True)[1].shape == (BATCH, QUERIES, QUERIES)


def test_the_middle_of_attend_can_be_replaced():
    layer, (query, value) = built(SharedKeys), sequences()
    layer.to_output.bias.assign(np.zeros(5))

    def doubled(attend, queries, keys, values):
        mix, weights = attend(queries, keys, values)
        return 2 * mix, weights

    found = layer.attend(query, layer.prepare(value), attention_fn=doubled, use_causal_mask=True)
    assert_close(found, 2 * layer(query, value, use_causal_mask=True))


def test_a_subclass_of_a_built_in_layer_can_change_one_projection():
    class Silent(ka.MultiHeadAttention):
        def project_query(self, q, at):
            return 0 * super().project_query(q, at)

    _, weights = Silent(2, 3)(*sequences(), return_attention_scores=True)
    assert_close(weights, np.full((BATCH, 2, QUERIES, KEYS), 1 / KEYS))


def test_a_call_goes_through_an_override_of_attend():
    class Halved(ka.LuongAttention):
        def attend(self, query, prepared, **options):
            return super().attend(query, prepared, **options) / 2

    assert_close(built(Halved)(*sequences()), built(ka.LuongAttention)(*sequences()) / 2)


@pytest.mark.parametrize(
    ("method", "function", "message"),
    [
        (
            "project_query",
            lambda _, x, at: x,
            r"must have shape \(batch, 1 heads, queries, width\)",
        ),
        ("project_memory", lambda _, key, value, at: key[:, None], "must be a pair"),
        ("project_memory", lambda _, key, value, at: (key, value), "give keys and values of shape"),
        ("score_heads", lambda _, query, key: query[:, 0], r"\(batch, heads, queries, keys\)"),
        ("build", lambda *_, **__: None, r"to end with `super\(\).build"),
    ],
)
def test_mistakes_are_named(method, function, message):
    layer = type("Wrong", (ka.AttentionBase,), {method: function})(num_heads=1)
    with pytest.raises(ValueError, match=message):
        layer.attend(layer(*sequences()), layer.prepare(sequences()[1]))


def test_a_single_step_needs_its_position():
    query, value = sequences()
    with pytest.raises(ValueError, match="`query_offset` must give"):
        built(SharedKeys)(query[:, 0], value)


@pytest.mark.parametrize(
    ("parent", "sizes"), [(ka.MultiHeadAttention, (2, 3)), (ka.BahdanauAttention, (5,))]
)
def test_an_override_can_build_on_the_method_that_it_replaces(parent, sizes):
    class Doubled(parent):
        def score_heads(self, query, key):
            return 2 * super().score_heads(query, key)

        def attend_heads(self, attend, query, key, value):
            reached.append(1)
            return super().attend_heads(attend, query, key, value)

    (query, value), reached = sequences(), []
    ours = built(lambda: Doubled(*sizes, scale=False))
    assert_close(ours(query, value), built(lambda: parent(*sizes, scale=2.0))(query, value), 1e-4)
    assert reached


def test_a_subclass_of_the_additive_layer_has_the_shape_of_its_own_output():
    class Narrow(ka.BahdanauAttention):
        def project_output(self, mix, query):
            return mix[:, 0, :, :2]

    assert Narrow(4).compute_output_shape((None, 5, 3), (None, 7, 8)) == (None, 5, 2)
    assert Narrow(4)(keras.Input((5, 3)), keras.Input((7, 8))).shape == (None, 5, 2)
