"""The mask rules, on every layer that they touch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_attention as ka
from tests import reference
from tests.helpers import (
    BATCH,
    KEYS,
    QUERIES,
    QUERY_KEY_LAYERS,
    WIDTH,
    assert_close,
    built,
    normal,
    own_key,
    padding,
    sequences,
    with_gradients,
)

every_layer = pytest.mark.parametrize("name", QUERY_KEY_LAYERS)


def masked(x, mask):
    x = tf.constant(x)
    x._keras_mask = tf.constant(mask)
    return x


@every_layer
def test_padded_cross_attention_equals_each_pair_alone(name):
    target, source = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    embed = layers.Embedding(9, WIDTH, mask_zero=True, embeddings_initializer="he_normal")
    model = keras.Model([target, source], built(name)(embed(target), embed(source)))
    lengths = [(5, 2), (1, 7), (3, 4)]
    rng = np.random.default_rng(0)
    targets, sources = (
        rng.integers(1, 9, (BATCH, n)) * padding(side, n)
        for side, n in zip(zip(*lengths, strict=True), (QUERIES, KEYS), strict=True)
    )
    together = model([targets, sources])
    for i, (t, s) in enumerate(lengths):
        assert_close(together[i, :t], model([targets[i : i + 1, :t], sources[i : i + 1, :s]])[0])
    assert_close(together._keras_mask, targets != 0)


@every_layer
def test_a_memory_may_be_padded_on_either_side(name):
    layer, (query, value) = built(name), sequences()
    mask = padding([7, 6, 4], KEYS) & ~padding([0, 2, 3], KEYS)
    together = layer(query, value, value_mask=mask)
    for i, first in enumerate((0, 2, 3)):  # positions count from the padded memory's start
        alone = layer(query[i : i + 1], value[i : i + 1, mask[i]], query_offset=np.array([-first]))
        assert_close(together[i], alone[0])


@every_layer
@pytest.mark.parametrize("size", [2, 4])
def test_no_mask_lands_on_the_wrong_axis_when_all_sizes_are_equal(name, size):
    layer, x = built(name), normal(size, size, WIDTH)
    pairs, keys = normal(size, size, size) > -0.5, padding(range(size, 0, -1), size)
    expected, _ = reference.attention(layer, x, x, allowed=(pairs & keys[:, None])[:, None])
    assert_close(layer(x, x, value_mask=keys, attention_mask=pairs), expected)


@pytest.mark.sweep
@every_layer
@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
@pytest.mark.parametrize("how", ["value_mask", "query_mask", "attention_bias"])
def test_a_row_with_nothing_to_read(name, dtype, how):
    layer, inputs = built(name, dtype=dtype), sequences()
    hide = {
        "value_mask": padding([KEYS, 0, KEYS], KEYS),
        "query_mask": padding([QUERIES, 0, QUERIES], QUERIES),
        "attention_bias": np.array([0, -np.inf, 0], "float32").reshape(-1, 1, 1, 1),
    }
    argument = {how: hide[how]}
    output, *gradients = with_gradients(lambda *x: layer(*x, **argument), inputs, layer.weights)
    same_output, weights = layer(*inputs, **argument, return_attention_scores=True)
    assert all(np.isfinite(g).all() for g in gradients)
    assert not np.any(weights[1])
    after_zero_mix = layer.get_weights()[7] if "multi_head" in name else np.zeros(WIDTH)
    tolerance = 1e-5 if dtype == "float32" else 1e-2
    assert_close(output[1], np.tile(after_zero_mix, (QUERIES, 1)), tolerance)
    assert_close(output, same_output, tolerance)
    assert_close(output[::2], layer(*inputs)[::2], tolerance)


def rnn(**kwargs):
    return ka.AttentionRNN(layers.GRUCell(4), ka.BahdanauAttention(5), **kwargs)


@pytest.mark.parametrize("name", [*QUERY_KEY_LAYERS, "pooling", "rnn"])
@pytest.mark.parametrize("garbage", [1e30, np.nan])
def test_garbage_in_padding_changes_nothing(name, garbage):
    masks = padding([5, 3, 0], QUERIES), padding([2, 0, 7], KEYS)
    layer = ka.AttentionPooling() if name == "pooling" else rnn() if name == "rnn" else built(name)

    def call(query, value):
        if name == "pooling":
            return tf.concat([layer(query, mask=masks[0]), layer(value, mask=masks[1])], 1)
        if name == "rnn":
            return layer(query, value, inputs_mask=masks[0], memory_mask=masks[1])
        return layer(
            query, value, own_key(layer, value * 2), query_mask=masks[0], key_mask=masks[1]
        )

    def results(filling):
        inputs = [
            np.where(m[..., None], x, filling) for x, m in zip(sequences(), masks, strict=True)
        ]
        call(*inputs)
        return with_gradients(call, inputs, layer.trainable_weights)

    assert_close(results(garbage), results(0.0), 0)


@every_layer
def test_the_future_changes_no_bit_of_the_past(name):
    layer, x = built(name), normal(BATCH, KEYS, WIDTH)
    changed = x.copy()
    changed[:, 4] += 1000
    before, after = (layer(y, y, use_causal_mask=True) for y in (x, changed))
    assert_close(before[:, :4], after[:, :4], 0)
    assert not np.allclose(before[:, 4], after[:, 4])


@every_layer
def test_a_masked_key_gets_exactly_nothing_beside_the_lowest_bias(name):
    bias = np.full((1, 1, 1, 1), np.finfo("float32").min)
    layer, (query, value), mask = built(name), sequences(), padding([3, 3, 3], KEYS)
    arguments = {"attention_mask": mask[:, None], "attention_bias": bias}
    output, weights = layer(query, value, **arguments, return_attention_scores=True)
    assert not np.any(weights[..., 3:])
    if not isinstance(layer, ka.MonotonicAttention):  # which walks past such keys
        assert_close(np.sum(weights, -1), np.ones(weights.shape[:-1]))
    assert_close(layer(query, value, **arguments), output)


@every_layer
def test_a_call_leaves_masks_on_its_inputs_and_nothing_on_the_layer(name):
    layer, mask = built(name), padding([7, 2, 4], KEYS)
    x = masked(normal(BATCH, KEYS, WIDTH), mask)
    output, weights = layer(x, x, return_attention_scores=True)
    assert_close(layer(x, x), output)
    assert_close([x._keras_mask, output._keras_mask], [mask, mask])
    assert getattr(weights, "_keras_mask", None) is None
    assert not any(isinstance(value, tf.Tensor) for value in vars(layer).values())


@every_layer
def test_a_named_mask_replaces_the_propagated_one(name):
    layer, (query, value) = built(name), sequences()
    named = {"query_mask": padding([5, 5, 2], QUERIES), "value_mask": padding([7, 2, 4], KEYS)}
    carrying = masked(query, padding([1, 1, 1], QUERIES)), masked(value, padding([1, 1, 1], KEYS))
    output = layer(*carrying, **named)
    assert_close(output, layer(query, value, **named))
    assert_close(output._keras_mask, named["query_mask"])


def test_a_named_query_mask_reaches_the_next_layer_of_a_functional_model():
    x, mask = keras.Input((None, WIDTH)), keras.Input((None,), dtype="int32")
    attended = ka.ScaledDotProductAttention()(x, x, query_mask=mask)
    assert attended._keras_mask is not None
    model = keras.Model([x, mask], ka.AttentionPooling()(attended, return_attention_scores=True))
    real = padding([7, 2, 4], KEYS)
    _, weights = model([normal(BATCH, KEYS, WIDTH), real.astype("int32")])
    assert_close(weights > 0, real)


@every_layer
def test_float16_stays_finite_with_large_inputs_and_a_large_bias(name):
    layer = built(name, dtype="mixed_float16")
    query, value = ((300 + x).astype("float16") for x in sequences())
    bias = np.zeros((1, 1, 1, KEYS), "float32")
    bias[..., 2:4] = 70_000, 70_001
    for arguments in ({}, {"attention_bias": bias}):
        output, weights = layer(query, value, **arguments, return_attention_scores=True)
        assert np.isfinite(weights).all()
        assert np.isfinite(layer(query, value, **arguments)).all()
        if name in ("dot", "luong", "bahdanau"):
            wide = built(name)(query, value, **arguments, return_attention_scores=True)
            assert_close((output, weights), wide, 2e-3)


@every_layer
def test_ragged_inputs_equal_padded_ones(name):
    layer, (query, value) = built(name), sequences()
    masks = {"query_mask": padding([5, 0, 2], QUERIES), "value_mask": padding([3, 7, 1], KEYS)}
    ragged = [tf.ragged.boolean_mask(*x) for x in zip((query, value), masks.values(), strict=True)]
    expected, expected_weights = layer(query, value, **masks, return_attention_scores=True)
    symbols = [keras.Input((None, WIDTH), ragged=True) for _ in ragged]
    model = keras.Model(symbols, layer(*symbols, return_attention_scores=True))
    assert model.outputs[0].ragged
    output, weights = tf.function(model)(ragged)
    assert output.row_lengths().numpy().tolist() == [5, 0, 2]
    assert_close((output.values, weights), (expected[masks["query_mask"]], expected_weights))


def test_ragged_inputs_to_pooling_and_the_rnn():
    (x, memory), masks = sequences(), (padding([5, 0, 2], QUERIES), padding([3, 7, 1], KEYS))
    ragged = [tf.ragged.boolean_mask(*pair) for pair in zip((x, memory), masks, strict=True)]
    pool, decoder = ka.AttentionPooling(), rnn()
    assert_close(pool(ragged[0]), pool(x, mask=masks[0]))
    expected = decoder(x, memory, inputs_mask=masks[0], memory_mask=masks[1])
    assert_close(decoder(*ragged).values, expected[masks[0]])


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_pooling_weights_sum_to_one_over_steps_or_are_zero_for_an_empty_row(dtype):
    layer, x = ka.AttentionPooling(dtype=dtype), normal(BATCH, KEYS, WIDTH)
    mask = padding([7, 0, 3], KEYS)
    pooled, weights = layer(masked(x, mask), return_attention_scores=True)
    assert_close(np.sum(weights, 1), np.array([1, 0, 1]))
    assert np.max(weights) < 1
    assert not np.any(pooled[1])
    assert getattr(pooled, "_keras_mask", None) is None
    results = with_gradients(lambda x: layer(x, mask=mask), [x], layer.weights)
    assert all(np.isfinite(result).all() for result in results)


@pytest.mark.parametrize("implementation", ["plain", "tiled"])
@pytest.mark.parametrize("window", [2**31 - 1, 2**31, 2**40])
@pytest.mark.parametrize("offset", [None, 2**30, np.array([-3, 0, 2**30])])
def test_the_widest_window_is_no_window(window, offset, implementation):
    layer = ka.ScaledDotProductAttention(sliding_window=window, implementation=implementation)
    for causal in (False, True):
        arguments = {"query_offset": offset, "use_causal_mask": causal}
        assert_close(layer(*sequences(), **arguments), built("dot")(*sequences(), **arguments))


@pytest.mark.parametrize("name", ["dot", "dot_tiled"])
def test_the_last_position_and_past_it(name):
    layer, last = built(name), 2**31 - QUERIES
    assert_close(layer(*sequences(), use_causal_mask=True, query_offset=last), layer(*sequences()))
    for offset in (last + 1, 2**40, np.array([0, 0, 2**32])):
        with pytest.raises(ValueError, match="`query_offset` must"):
            layer(*sequences(), use_causal_mask=True, query_offset=offset)


def test_an_additive_integer_mask_is_refused_wherever_it_is_given():
    layer, x, decoder = built("multi_head"), tf.constant(normal(BATCH, KEYS, WIDTH)), rnn()
    ids, symbol = 7 * padding([7, 2, 4], KEYS), keras.Input((KEYS, WIDTH), BATCH)
    for call in (
        lambda mask: layer(x, x, query_mask=mask),
        lambda mask: layer(x, x, value_mask=mask),
        lambda mask: layer(x, x, x + 1, key_mask=mask),
        lambda mask: layer(x, x, attention_mask=mask[:, None]),
        lambda mask: layer.attend(x, layer.prepare(x, mask=mask)),
        lambda mask: layer.step(x, layer.init_cache(BATCH, KEYS), mask)[0],
        lambda mask, pool=ka.AttentionPooling(): pool(x, mask=mask),  # noqa: B008
        lambda mask: decoder(x, x, inputs_mask=mask),
        lambda mask: decoder(x, x, memory_mask=mask),
    ):
        assert_close(call(ids), call(ids > 0))  # ids themselves are a mask
        additive = np.where(ids > 0, 0, -10_000)
        with pytest.raises(ValueError, match="attention_bias"):
            call(additive)
        with pytest.raises(tf.errors.InvalidArgumentError, match="attention_bias"):
            tf.function(call, autograph=False)(tf.constant(additive))
    with pytest.raises(ValueError, match="attention_bias"):
        layer(symbol, symbol, value_mask=additive)


@pytest.mark.parametrize("name", [*QUERY_KEY_LAYERS, "pooling", "rnn"])
@pytest.mark.parametrize("shape", [(2, 3, 0), (0, 3, 4), (2, 0, 4)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gradients_with_an_axis_of_size_zero(name, shape, dtype):
    batch, queries, keys = shape
    inputs = [normal(batch, n, WIDTH, dtype=dtype) for n in (queries, keys)]
    if name == "pooling":
        layer, inputs = ka.AttentionPooling(dtype=dtype), inputs[1:]
    elif name == "rnn":
        inputs[0] = normal(batch, 3, WIDTH, dtype=dtype)
        parts = layers.GRUCell(4, dtype=dtype), ka.BahdanauAttention(5, dtype=dtype)
        layer = ka.AttentionRNN(*parts, dtype=dtype)
    else:
        layer = built(name, dtype=dtype)
    assert all(np.isfinite(x).all() for x in with_gradients(layer, inputs))
