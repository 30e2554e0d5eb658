"""Sinks. In test_harness.py, the latent layer has them too."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from keras_attention._core import kernels
from tests import reference
from tests.helpers import (
    WIDTH,
    assert_close,
    assert_gradients_match_differences,
    built,
    normal,
    padding,
    sequences,
    with_gradients,
)


@pytest.mark.parametrize(
    ("kernel", "name", "implementation", "queries"),
    [
        ("plain", "multi_head", "plain", 5),
        ("tiled", "multi_head_positions_tiled", "tiled", 5),
        ("one query", "bahdanau", "auto", 1),
    ],
)
def test_each_kernel_has_the_formula_s_gradients(
    kernel, name, implementation, queries, monkeypatch
):
    layer = built(name, use_sinks=True, implementation=implementation, dtype="float64")
    inputs = [normal(3, n, WIDTH, dtype="float64") for n in (queries, 37)]
    real, used, choose = padding([37, 5, 0], 37), set(), kernels.kernel_for

    def listed(*arguments):
        used.add((chosen := choose(*arguments)).name)
        return chosen

    def formula(arrays):
        allowed = real[:, None, None]
        return reference.attention(layer, *arrays[:2], weights=arrays[2:], allowed=allowed)[0]

    monkeypatch.setattr("keras_attention._base.attend.kernel_for", listed)
    with_nan = [inputs[0], np.where(real[..., None], inputs[1], np.nan)]
    output, *gradients = with_gradients(
        lambda *x: layer(*x, value_mask=real), with_nan, layer.weights
    )
    arrays = [*inputs, *layer.get_weights()]
    assert used == {kernel}
    assert_close(output, formula(arrays), 1e-10)
    assert_gradients_match_differences(gradients, formula, arrays)


@pytest.mark.parametrize("flash_attention", [False, True])
def test_in_the_function_a_sink_is_a_key_with_no_value(flash_attention):
    query, key, value = (normal(3, 7, 4, 5, seed=i) for i in range(3))
    sinks, real = np.array([0.5, -np.inf, 90, -2], "float32"), padding([7, 3, 0], 7)
    shares = np.exp(np.einsum("bqhw,bkhw->bhqk", query, key, dtype=float) / 5**0.5)
    shares *= real[:, None, None]
    shares /= shares.sum(-1, keepdims=True) + np.exp(sinks.astype(float))[:, None, None] + 1e-300
    options = {"mask": real[:, None, None], "flash_attention": flash_attention}
    output, *gradients = with_gradients(
        lambda *x: ka.ops.dot_product_attention(*x[:3], sinks=x[3], **options),
        [query, key, value, sinks],
    )
    assert_close(output, np.einsum("bhqk,bkhw->bqhw", shares, value))
    assert all(np.isfinite(x).all() for x in gradients)

    x = keras.Input((7, 4, 5))
    model = keras.Model(x, ka.ops.dot_product_attention(x, x, x, sinks=sinks))
    assert_close(model(query), ka.ops.dot_product_attention(query, query, query, sinks=sinks))


def test_with_keras_s_masks_a_sink_still_takes_its_share():
    layer, real = built("multi_head", use_sinks=True, keras_masks=True), padding([7, 3, 0], 7)
    layer.sinks.logits.assign([4.0, 5.0])
    expected, _ = reference.attention(layer, *sequences(), allowed=real[:, None, None])
    assert_close(layer(*sequences(), value_mask=real), expected, 1e-4)


def test_the_norm_s_epsilon():
    layer = built("multi_head", qk_norm=True, qk_norm_epsilon=0.5)
    assert_close(layer(*sequences()), reference.attention(layer, *sequences())[0], 1e-4)
    assert layer.get_config()["qk_norm_epsilon"] == 0.5


def test_refusals():
    x = tf.ones((1, 3, 4, 5))
    with pytest.raises(ValueError, match=r"one logit for each head, \(4,\)"):
        ka.ops.dot_product_attention(x, x, x, sinks=[1.0, 2.0])
    with pytest.raises(ValueError, match="`use_sinks` must be left out"):
        ka.CoverageAttention(3, use_sinks=True)
    with pytest.raises(ValueError, match="`qk_norm_epsilon` must be a positive number"):
        ka.MultiHeadAttention(2, 3, qk_norm_epsilon=0)
