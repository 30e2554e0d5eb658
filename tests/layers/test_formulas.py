"""Outputs, weights and gradients against float64 NumPy."""

import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from tests import reference
from tests.helpers import (
    BATCH,
    KEYS,
    QUERIES,
    QUERY_KEY_LAYERS,
    WIDTH,
    assert_close,
    assert_gradients_match_differences,
    built,
    normal,
    own_key,
    padding,
    randomize,
    sequences,
    with_gradients,
)

every_layer = pytest.mark.parametrize("name", QUERY_KEY_LAYERS)


@every_layer
@pytest.mark.parametrize("scale", [True, False, 1, 0.3, "learned"])
def test_every_form_of_scale(name, scale):
    layer = built(name, scale=scale, dtype="float64")
    query, value = sequences("float64")
    key = own_key(layer, normal(BATCH, KEYS, WIDTH, seed=1, dtype="float64"))
    expected = reference.attention(layer, query, value, key)
    assert_close(layer(query, value, key, return_attention_scores=True), expected, 1e-10)
    assert_close(layer(query, value, key), expected[0], 1e-10)


@every_layer
def test_a_cap_and_a_window(name):
    layer = built(name, soft_cap=0.5, sliding_window=2, dtype="float64")
    assert layer.get_config().items() >= {"soft_cap": 0.5, "sliding_window": 2}.items()
    found = layer(*(inputs := sequences("float64")), return_attention_scores=True)
    assert_close(found, reference.attention(layer, *inputs), 1e-10)


@every_layer
def test_all_masks_and_a_bias_together_with_their_gradients(name):
    layer = built(name, scale="learned", dtype="float64")
    query, value = sequences("float64")
    key = normal(BATCH, KEYS, WIDTH, seed=1, dtype="float64")
    bias = normal(BATCH, 1, QUERIES, KEYS, dtype="float64")
    offset = np.array([2, 0, 1])
    masks = {
        "query_mask": padding([5, 3, 4], QUERIES),
        "value_mask": padding([7, 6, 4], KEYS),
        "key_mask": normal(BATCH, KEYS) > -1,
        "attention_mask": normal(BATCH, QUERIES, KEYS) > -1,
    }
    keys = (masks["value_mask"] & masks["key_mask"])[:, None]
    allowed = (masks["query_mask"][..., None] & keys & masks["attention_mask"])[:, None]

    def call(q, v, k, b, **kwargs):
        q, k = q + 0 * tf.reduce_sum(k), own_key(layer, k)  # so an unused key has a gradient
        return layer(
            q, v, k, attention_bias=b, use_causal_mask=True, query_offset=offset, **masks, **kwargs
        )

    def formula(arrays):
        q, v, k, b, *weights = arrays
        return reference.attention(
            layer,
            q,
            v,
            own_key(layer, k),
            weights=weights,
            allowed=allowed,
            bias=b,
            causal=True,
            offset=offset,
            real=keys[:, 0],
        )

    inputs = [query, value, key, bias]
    arrays = [*inputs, *layer.get_weights()]
    assert_close(call(*inputs, return_attention_scores=True), formula(arrays), 1e-10)
    _, *gradients = with_gradients(call, inputs, layer.trainable_weights)
    assert_gradients_match_differences(gradients, lambda xs: formula(xs)[0], arrays)


@pytest.mark.parametrize(
    ("layer", "shapes", "start"),
    [
        (ka.BahdanauAttention(4, scale="learned"), [(3, 4), (9, 4), (4,), (4,), ()], 1 / 2),
        (
            ka.BahdanauAttention(4, use_bias=False, scale="learned"),
            [(3, 4), (9, 4), (4,), ()],
            1 / 2,
        ),
        (ka.LuongAttention(scale="learned"), [(3, 9), ()], 1 / 3),
        (
            ka.MultiHeadAttention(2, 16, 5, use_bias=False, qk_norm=True, scale="learned"),
            [(3, 2, 16), (9, 2, 16), (7, 2, 5), (2, 5, 3), (16,), (16,), ()],
            1 / 4,
        ),
    ],
)
def test_the_order_of_weights_and_the_start_of_a_learned_scale(layer, shapes, start):
    layer(normal(2, 5, 3), normal(2, 6, 7), normal(2, 6, 9))
    assert [w.shape for w in layer.get_weights()] == shapes
    assert_close(np.exp(layer.get_weights()[-1]), start)


def test_score_is_the_table_s_formula_before_scaling():
    layer = built("bahdanau", scale=True)
    query, key = sequences()
    w, u, b, v = layer.get_weights()
    assert_close(
        layer.score(query, key), np.tanh((query @ w)[:, :, None] + (key @ u + b)[:, None]) @ v
    )


def test_pooling_and_its_gradients():
    x, mask = normal(BATCH, KEYS, WIDTH, dtype="float64"), padding([7, 2, 4], KEYS)
    layer = ka.AttentionPooling(13, dtype="float64")
    layer.build(x.shape)
    randomize(layer)

    def formula(arrays):
        x, u, b, v = arrays
        shares = np.exp(np.tanh(x @ u + b) @ v) * mask
        shares /= shares.sum(1, keepdims=True)
        return np.einsum("bs,bsw->bw", shares, x), shares

    arrays = [x, *layer.get_weights()]
    assert_close(layer(x, mask=mask, return_attention_scores=True), formula(arrays), 1e-10)
    _, *gradients = with_gradients(lambda x: layer(x, mask=mask), [x], layer.trainable_weights)
    assert_gradients_match_differences(gradients, lambda xs: formula(xs)[0], arrays)


@pytest.mark.parametrize("position", [1_000_003, 2**24 + 1, 2**31 - 20])
@pytest.mark.parametrize("compiled", [False, True])
def test_rotary_positions_are_as_exact_far_away(position, compiled):
    layer = built("multi_head_options", sliding_window=None, rotary_base=10_000.0)
    call = tf.function(layer, jit_compile=True) if compiled else layer
    actual = call(*sequences(), query_offset=position, return_attention_scores=True)
    assert_close(actual, reference.attention(layer, *sequences("float64"), offset=position))
