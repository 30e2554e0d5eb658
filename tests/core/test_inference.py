"""The kernels that only XLA runs: for masked inference, for a long cache and for additive tiles."""

import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from keras_attention._core import kernels
from keras_attention._core.kernels import capped, filled
from tests import reference
from tests.helpers import assert_close, normal, padding, randomize, with_gradients


@pytest.fixture
def used(monkeypatch):
    names = []

    def listed(kernel):
        return kernel._replace(run=lambda *args: names.append(kernel.name) or kernel.run(*args))

    monkeypatch.setattr(kernels, "KERNELS", [*map(listed, kernels.KERNELS)])
    monkeypatch.setattr(capped, "LEAST_PAIRS", 1)
    monkeypatch.setattr(filled, "BLOCK", 3)
    return names


def in_xla(function):
    return tf.function(function, jit_compile=True, autograph=False)


def in_float64(query, key, value, allowed):
    """For (batch, length, heads, width), where two query heads share each key head."""
    key, value = (np.repeat(x.astype(float), 2, axis=2) for x in (key, value))
    scores = np.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
    weights = np.where(allowed, np.exp(scores - scores.max(-1, keepdims=True)), 0)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return np.einsum("bhqk,bkhd->bqhd", weights, value)


@pytest.mark.parametrize(("kernel", "keys"), [("capped", 17), ("filled", 24)])
def test_a_hidden_key_may_hold_anything_and_an_empty_row_gives_zeros(kernel, keys, used):
    attend = in_xla(lambda q, k, v, mask: ka.ops.dot_product_attention(q, k, v, mask=mask))
    query, key, value = normal(3, 5, 4, 7), normal(3, keys, 2, 7), normal(3, keys, 2, 7, seed=1)
    for end in (0, 2, 10, keys):  # no block, one, several, and the whole cache at once
        allowed = (normal(3, 1, 5, keys) > -0.5) & (np.arange(keys) < end)
        allowed[1, :, 2], allowed[0, :, 1:, 1], allowed[0, :, 0, 1] = False, False, end > 0
        expected = in_float64(query, key, value, allowed)
        assert_close(attend(query, key, value, allowed), expected)
        for poison in (np.nan, np.inf, 3e38):
            spoilt = key.copy()
            spoilt[0, 1, 0] = poison
            found = attend(query, spoilt, value, allowed).numpy()
            if end and np.isnan(poison):  # for the one query that reads it, in its two heads
                assert np.isnan(found[0, 0, :2]).all()
            found[0, 0, :2] = expected[0, 0, :2]
            assert_close(found, expected)
    assert used == [kernel]


def test_a_step_reads_no_block_past_the_filled_part_of_its_cache(used):
    layer, x = ka.MultiHeadAttention(2, 4), normal(2, 5, 8)
    expected = layer(x, x, use_causal_mask=True)
    _, cache = layer.step(x[:, :4], layer.init_cache(2, 24))
    # A weight of 0 would not hide these values.
    value = np.where(np.arange(24)[:, None] < 6, cache.value, np.nan)
    assert_close(in_xla(layer.step)(x[:, 4], cache._replace(value=value))[0], expected[:, 4])
    assert used[-1] == "filled"


@pytest.mark.parametrize("shift", [0.0, 60.0], ids=["factored", "out of range"])
def test_additive_tiles_and_their_gradients(shift, small_tiles):
    layer, x, mask = (
        ka.BahdanauAttention(3, implementation="tiled"),
        normal(2, 9, 8),
        padding([9, 4], 9),
    )
    layer.build(x.shape, x.shape)
    query_kernel, key_kernel, bias, vector = randomize(layer).get_weights()
    # The query's and the key's terms cancel, so the tanh is not saturated.
    x[..., 0], query_kernel[0] = 1, shift
    layer.set_weights([query_kernel, key_kernel, bias - shift, vector])
    plain = ka.BahdanauAttention(3, implementation="plain")
    plain.build(x.shape, x.shape)
    plain.set_weights(layer.get_weights())

    def results(layer, x):
        return with_gradients(lambda x: layer(x, x, value_mask=mask), [x], layer.trainable_weights)

    compiled = in_xla(lambda x: results(layer, x))
    found = compiled(x)
    formula, _ = reference.attention(
        layer, x, x, weights=layer.get_weights(), allowed=mask[:, None, None], real=mask
    )
    assert_close(found[0], formula, 1e-4)
    assert_close(found, results(plain, x), 1e-3)
    assert small_tiles
    assert "conditional(" in compiled.experimental_get_compiler_ir(x)("hlo")


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1), ("float32", 1e5), ("float64", 30)])
def test_a_saved_model_hides_keys_without_infinity_and_as_exactly(dtype, size, tmp_path):
    query, key, value = (normal(2, 5, 3, seed=i, dtype=dtype) for i in range(3))
    query, key = -size * np.abs(query), size * np.abs(key)  # every score is far below 0
    key[:, 4], allowed = np.nan, (np.tri(5, k=-1) > 0)[None]  # and the first query has no key
    layer, root = ka.ScaledDotProductAttention(dtype=dtype), tf.Module()

    def attend(query, key):
        return layer(query, value, key, attention_mask=allowed, return_attention_scores=True)

    root.attend = tf.function(attend, [tf.TensorSpec(query.shape, dtype)] * 2)
    tf.saved_model.save(root, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    (function,) = loaded.attend.concrete_functions
    assert "Min" in {x.type for x in function.graph.get_operations()}
    output, weights = loaded.attend(query, key)
    assert not np.any(np.where(allowed, 0, weights))
    assert_close([output, weights], attend(query, key), 2 * np.finfo(dtype).eps)
