"""One-step queries, `prepare` and `attend`, and the key-value cache."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_attention as ka
from tests.helpers import (
    BATCH,
    KEYS,
    QUERIES,
    QUERY_KEY_LAYERS,
    STATELESS_LAYERS,
    WIDTH,
    assert_close,
    built,
    in_steps,
    normal,
    own_key,
    padding,
    sequences,
    with_gradients,
)

every_layer = pytest.mark.parametrize("name", QUERY_KEY_LAYERS)
LEFT_PADDED = padding([7, 3, 5], KEYS)[:, ::-1]


@pytest.mark.parametrize("name", STATELESS_LAYERS)
def test_one_step_equals_that_row_of_a_full_call(name, small_tiles):
    layer, (query, value) = built(name), sequences()
    common = {"use_causal_mask": True, "return_attention_scores": True, "value_mask": LEFT_PADDED}
    output, weights = layer(query, value, **common)
    assert_close(
        layer(query[:, 3], value, query_offset=3, **common), (output[:, 3], weights[..., 3, :])
    )
    without_weights = layer(query, value, use_causal_mask=True, value_mask=LEFT_PADDED)
    assert bool(small_tiles) == name.endswith("_tiled")
    assert_close(without_weights, output)


@every_layer
@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_attend_equals_a_full_call_and_reads_propagated_masks(name, dtype):
    layer, (query, value) = built(name, dtype=dtype), sequences()
    query[1, 2:] = value[2, 4:] = 0
    query, value = layers.Masking()(query), layers.Masking()(value)
    keywords = {
        "attention_bias": normal(1, 1, QUERIES, KEYS),
        "attention_mask": normal(BATCH, QUERIES, KEYS) > -1,
        "use_causal_mask": True,
        "query_offset": 1,
        "return_attention_scores": True,
    }
    prepared = layer.prepare(value, own_key(layer, value * 2))
    assert all(len(x) == BATCH for x in prepared if x is not None)
    result = layer.attend(query, prepared, **keywords)
    # Latent attention multiplies in another order here, so it rounds differently.
    rounding = {"float32": 1e-5, "mixed_float16": 5e-3}[dtype] if name == "latent" else 0
    assert_close(result, layer(query, value, own_key(layer, value * 2), **keywords), rounding)
    assert_close(result[0]._keras_mask, query._keras_mask)


@pytest.mark.parametrize("implementation", ["plain", "tiled"])
def test_a_left_padded_prompt_equals_that_prompt_alone(implementation):
    layer, x = (
        built("multi_head_options", implementation=implementation),
        normal(BATCH, KEYS, WIDTH),
    )
    output, cache = layer.step(
        np.where(LEFT_PADDED[..., None], x, np.nan), layer.init_cache(BATCH, 9), LEFT_PADDED
    )
    assert_close(output[1:2, 4:], layer(x[1:2, 4:], x[1:2, 4:], use_causal_mask=True))
    assert cache.index.numpy().tolist() == [KEYS] * BATCH
    assert_close(cache.mask, np.pad(LEFT_PADDED, ((0, 0), (0, 2))))


def test_gradients_flow_through_the_cache():
    layer, x = built("multi_head_options"), normal(BATCH, KEYS, WIDTH)

    def decode(x):
        return in_steps(layer.step, layer.init_cache(BATCH, KEYS + 2), x, [3, 4, KEYS])

    cached = with_gradients(decode, [x], layer.weights)
    assert_close(
        cached,
        with_gradients(lambda x: layer(x, x, use_causal_mask=True), [x], layer.weights),
        1e-4,
    )


def test_a_step_leaves_the_old_cache_alone_and_grouped_heads_shrink_it():
    layer = built("multi_head_options", dtype="mixed_float16")
    empty = layer.init_cache(BATCH, KEYS)
    output, cache, weights = layer.step(normal(BATCH, WIDTH), empty, return_attention_scores=True)
    assert not any(np.any(x) for x in empty)
    assert (cache.key.shape, output.dtype) == ((BATCH, 2, KEYS, 6), tf.float16)
    assert_close(weights, np.broadcast_to(np.eye(KEYS)[0], (BATCH, 4, KEYS)))


def test_running_past_the_cache_raises_or_under_xla_gives_nan():
    layer, x = built("multi_head"), tf.constant(normal(BATCH, 2, WIDTH))
    _, cache = layer.step(x, layer.init_cache(BATCH, 3))
    with pytest.raises(ValueError, match="max_length"):
        layer.step(x, cache)
    with pytest.raises(tf.errors.InvalidArgumentError, match="max_length"):
        tf.function(layer.step, autograph=False)(x, cache)
    compiled = tf.function(layer.step, jit_compile=True, autograph=False)
    assert np.isnan(compiled(x, cache)[0]).all()
    assert np.isfinite(compiled(x[:, :1], cache)[0]).all()


def test_step_by_step_methods_need_a_built_layer():
    layer = ka.MultiHeadAttention(2, 4)
    for call in (lambda: layer.prepare(normal(2, 3, 4)), lambda: layer.init_cache(2, 3)):
        with pytest.raises(ValueError, match="needs a built layer"):
            call()


@pytest.mark.parametrize(
    "other",
    [
        {"num_key_value_heads": 4},
        {"num_key_value_heads": 1},
        {"value_dim": 5},
        {"dtype": "float64"},
    ],
)
def test_another_layer_s_cache_or_memory_is_refused(other):
    layer, other = built("multi_head_options"), built("multi_head_options", **other)
    rnn, x = ka.AttentionRNN(layers.GRUCell(WIDTH), layer), normal(BATCH, KEYS, WIDTH)
    _, *states = rnn(x, x), *rnn.get_initial_state(BATCH)
    for call in (
        lambda: layer.step(x, other.init_cache(BATCH, 9)),
        lambda: layer.attend(x, other.prepare(x)),
        lambda: built("bahdanau").attend(x, built("luong").prepare(x)),
        lambda: rnn.step(x[:, 0], states, other.prepare(x), query_offset=0),
    ):
        with pytest.raises(ValueError, match="must come from this layer's"):
            call()


def test_step_by_step_methods_refuse_symbolic_inputs():
    layer, x, symbol = built("multi_head"), normal(BATCH, KEYS, WIDTH), keras.Input((None, WIDTH))
    rnn = ka.AttentionRNN(layers.GRUCell(WIDTH), layer)
    rnn(x, x)
    for call in (
        lambda: layer.step(symbol, layer.init_cache(BATCH, 9)),
        lambda: layer.prepare(symbol),
        lambda: layer.score(symbol, symbol),
        lambda: layer.attend(symbol, layer.prepare(x)),
        lambda: rnn.step(symbol[:, 0], rnn.get_initial_state(BATCH), layer.prepare(x)),
    ):
        with pytest.raises(ValueError, match="symbolic"):
            call()
