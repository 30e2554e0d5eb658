"""`layer(x)`, `TransformerBlock` and the position layers. test_harness.py has them too."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka
from tests import reference
from tests.base.mechanisms import RunningMean
from tests.helpers import (
    QUERY_KEY_LAYERS,
    WIDTH,
    Distance,
    assert_close,
    built,
    in_mode,
    normal,
    padding,
    randomize,
    sequences,
    with_gradients,
)

# Padding after the text, before it, and inside it.
REAL = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 1, 0, 1, 1]], bool)
MEMORY_REAL = padding([7, 3, 5], 7)


def with_nan(x, real):
    return np.where(real[..., None], x, np.nan)


@pytest.mark.parametrize("name", ["multi_head_options", "bahdanau", "location"])
def test_one_argument_is_self_attention_with_one_mask(name):
    layer, (x, _) = built(name), sequences()
    expected = layer(x, x, query_mask=REAL, value_mask=REAL)
    assert np.abs(expected - layer(x, x)).max() > 0.01
    for mask in ("mask", "query_mask", "value_mask"):
        assert_close(layer(with_nan(x, REAL), **{mask: REAL}), expected, 0)
    model = keras.Sequential([keras.Input((None, WIDTH)), layers.Masking(), layer])
    assert_close(output := model(x * REAL[..., None]), expected, 0)
    assert_close(output._keras_mask, REAL)
    assert layer.compute_output_shape(x.shape) == output.shape
    assert_close(layer(query=output, mask=True), layer(output.numpy(), output.numpy()), 0)


def test_key_dim_defaults_to_the_width_over_the_heads():
    layer = ka.MultiHeadAttention(3, rotary_base=9.0, qk_norm=True)
    twin = ka.MultiHeadAttention.from_config(layer.get_config())
    for each in (layer, twin):
        each(normal(1, 2, 12), normal(1, 3, 5))
        assert [tuple(w.shape) for w in each.weights[:6:2]] == [(12, 3, 4), (5, 3, 4), (5, 3, 4)]


@pytest.mark.parametrize(
    ("name", "cross", "options"),
    [
        ("multi_head", None, {}),
        ("custom", None, {"causal": True, "norm": "rms", "gated": True, "activation": "silu"}),
        ("latent", "bahdanau", {"norm_first": False, "activation": "relu", "epsilon": 0.1}),
        ("dot", "multi_head", {"causal": False, "use_bias": False, "hidden_dim": 3}),
    ],
)
def test_a_block_follows_its_formula_and_never_reads_padding(name, cross, options):
    crossing = cross and QUERY_KEY_LAYERS[cross]()
    block = ka.TransformerBlock(QUERY_KEY_LAYERS[name](), cross_attention=crossing, **options)
    x, memory = sequences()
    given = [with_nan(x, REAL), with_nan(memory, MEMORY_REAL)][: 1 + bool(cross)]
    masks = {"mask": REAL, **({"memory_mask": MEMORY_REAL} if cross else {})}
    block(*given, **masks)
    randomize(block)
    output, *gradients = with_gradients(lambda *x: block(*x, **masks), given, block.weights)
    assert block.causal == options.get("causal", bool(cross))
    assert block.hidden_dense.kernel.shape == (WIDTH, options.get("hidden_dim", 4 * WIDTH))
    assert_close(output[REAL], reference.block(block, x, REAL, memory, MEMORY_REAL)[REAL], 1e-4)
    assert_close(output._keras_mask, REAL)
    assert all(np.isfinite(x).all() for x in gradients)


def test_dropout_drops_each_branch_and_only_in_training():
    block, x = ka.TransformerBlock(ka.LuongAttention(), dropout=0.5, seed=1), normal(8, 25, 20)
    assert np.all(block(x) != x)
    assert abs(np.mean(block(x, training=True) == x) - 0.5**2) < 0.03


@pytest.mark.parametrize(
    "make",
    [
        ka.SinusoidalPositions,
        lambda: ka.LearnedPositions(3),
        lambda: ka.TransformerBlock(ka.LinearAttention(2, 4)),
        lambda: ka.TransformerBlock(ka.LuongAttention(), cross_attention=ka.LuongAttention()),
    ],
)
def test_a_packed_or_ragged_document_gets_what_it_gets_alone(make):
    layer, (x, memory) = make(), sequences()
    given, ids = [x, memory], np.array([[4, 4, 4, 1, 1]])
    if getattr(layer, "cross_attention", None):
        ids = ids, np.array([[4, 4, 4, 1, 1, 1, 1]])
    else:
        given.pop()
    layer(*given, segment_ids=ids)
    packed = randomize(layer)(*given, segment_ids=ids)
    for part in (slice(3), slice(3, None)):
        assert_close(packed[:, part], layer(*(y[:, part] for y in given)), 1e-4)
    ragged = layer(tf.RaggedTensor.from_tensor(x, [3, 1, 2]), *(y[:, :3] for y in given[1:]))
    assert_close(ragged[2], packed[2, :2], 1e-4)


@pytest.mark.parametrize(
    "ids", [None, np.array([[0, 0, 1, 1, 1], [7, 7, 2, 2, 3], [0, 1, 1, 2, 2]])]
)
def test_positions_count_from_each_document_s_first_real_position(ids):
    x, _ = sequences()
    given = {"x": with_nan(x, REAL), "mask": REAL, "segment_ids": ids}
    output = ka.SinusoidalPositions(50.0)(**given)
    assert_close(output, reference.sinusoids(x, REAL, ids, base=50.0))
    assert_close(output._keras_mask, REAL)
    unscaled = ka.SinusoidalPositions(50.0, scale_inputs=False)(**given)
    assert_close((output - unscaled)[REAL], (WIDTH**0.5 - 1) * x[REAL])
    learned = ka.LearnedPositions(4)  # fewer than the inputs have, with their padding
    output = learned(**given)
    assert_close(output[REAL], (x + learned.table.numpy()[reference.numbered(REAL, ids)])[REAL])


def test_sinusoids_stay_exact_far_out_and_a_table_starts_small():
    layer, x = ka.SinusoidalPositions(), np.zeros((1, 1, 4), "float32")
    layer(x)
    far, angles = np.array([10**8]), 10**8 / np.array([1, 100])
    expected = np.stack([np.sin(angles), np.cos(angles)], axis=1).reshape(1, 1, 4)
    assert_close(layer.step(x, far)[0], expected)
    (learned := ka.LearnedPositions(500)).build((None, None, 20))
    assert abs(np.std(learned.table) - 0.02) < 0.001


def test_a_text_beyond_the_table_cannot_pass_for_an_answer():
    layer, x = ka.LearnedPositions(4), normal(1, 5, 3)
    layer(x[:, :4])
    assert np.isnan(in_mode("xla", layer)(x)).all()
    with pytest.raises(tf.errors.InvalidArgumentError, match="has 4 positions"):
        in_mode("graph", layer)(x)


def translator():
    embed = keras.Sequential([layers.Embedding(12, 8, mask_zero=True), ka.LearnedPositions(8)])
    source, target = (keras.Input((None,), dtype="int32") for _ in range(2))
    memory = ka.TransformerBlock(ka.MultiHeadAttention(2), name="encoder")(2 * embed(source))
    x = embed(target)
    for name in ("first", "second"):
        own, cross = ka.MultiHeadAttention(2), ka.MultiHeadAttention(2)
        x = ka.TransformerBlock(own, cross_attention=cross, name=name)(x, ops.tanh(memory))
    no_padding = -99 * np.eye(1, 12, dtype="float32")
    return randomize(keras.Model([source, target], layers.Dense(12)(x) + no_padding))


def test_a_translator_finds_its_masks_names_its_maps_and_generates_from_caches():
    model, source = translator(), np.array([[0, 3, 4, 5, 0], [6, 7, 8, 9, 3]])
    start, lines = np.array([[1], [2]]), []
    generator = ka.Generator(model, end_id=None)
    ids = generator([source, start], max_new_tokens=7).ids.numpy()
    logits = model([source[:1, 1:4], np.hstack([start, ids])[:1, :-1]]).numpy()
    assert ids[0].tolist() == logits[0].argmax(-1).tolist()
    generator.summary(print_fn=lines.append)
    assert "recomputed" not in "".join(lines)
    assert "".join(lines).count("from a cache") == 2
    maps = ka.inspection.attention_maps(model, [source, ids])
    assert [*maps] == ["encoder/self", "first/self", "first/cross", "second/self", "second/cross"]
    assert not maps["second/cross"][0][..., [0, 4]].any()


@pytest.mark.parametrize("make", [lambda: ka.LinearAttention(2, 4), RunningMean, Distance])
def test_a_stack_steps(make):
    parts = [layers.Masking(), ka.SinusoidalPositions(), ka.TransformerBlock(make(), causal=True)]
    model = randomize(keras.Sequential([keras.Input((None, WIDTH)), *parts]))
    x = sequences()[0] * REAL[..., None]
    stepper, outputs = ka.Stepper(model), []
    cache = stepper.init_cache(3, 5)
    for chunk in np.split(x, [1, 4], axis=1):
        output, cache = stepper.step(chunk, cache)
        outputs.append(output)
    assert_close(np.hstack(outputs)[REAL], model(x)[REAL], 1e-4)


def test_loaded_blocks_keep_their_weights_apart_or_shared_and_frozen_as_they_were(tmp_path):
    shared = ka.MultiHeadAttention(2)
    blocks = [ka.TransformerBlock(x) for x in (shared, ka.MultiHeadAttention(2), shared)]
    model = randomize(keras.Sequential([keras.Input((None, 4)), *blocks]))
    blocks[1].trainable, blocks[1].attention.trainable = False, True
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(normal(1, 3, 4)), model(normal(1, 3, 4)), 0)
    assert loaded.layers[0].attention is loaded.layers[2].attention
    assert len({w.path for w in loaded.weights}) == len(model.weights)
    assert len(loaded.trainable_weights) == len(model.trainable_weights) < len(model.weights)


def test_a_subclass_that_makes_its_own_attention_loads():
    class Causal(ka.TransformerBlock):
        def __init__(self, heads, **kwargs):
            super().__init__(ka.MultiHeadAttention(heads), causal=True, **kwargs)

    twin = Causal.from_config(Causal(3, gated=True).get_config())
    assert (twin.attention.num_heads, twin.causal, twin.gated) == (3, True, True)


@pytest.mark.filterwarnings("ignore:.*build")
def test_a_mask_that_is_lost_between_blocks_inside_a_call_is_refused():
    class Encoder(keras.Model):
        def __init__(self, **options):
            super().__init__()
            self.masking, self.options = layers.Masking(), options
            self.blocks = [ka.TransformerBlock(ka.LuongAttention()) for _ in range(2)]

        def call(self, x):
            return self.blocks[1](2 * self.blocks[0](self.masking(x)), **self.options)

    with pytest.raises(ValueError, match="pass it on as `mask`"):
        Encoder()(normal(1, 3, 4))
    assert Encoder(mask=True)(normal(1, 3, 4)).shape == (1, 3, 4)
