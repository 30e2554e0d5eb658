import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from tests.helpers import QUERY_KEY_LAYERS, assert_close, built, normal, sequences


@pytest.mark.parametrize("name", QUERY_KEY_LAYERS)
def test_it_acts_in_training_only_and_the_returned_weights_come_before_it(name):
    quiet = {"noise": 0} if name in ("monotonic", "stepwise") else {}
    layer, inputs = built(name, dropout=0.5, seed=1, **quiet), sequences()
    output, weights = built(name)(*inputs, return_attention_scores=True)
    assert_close(layer(*inputs), output)
    first, returned = layer(*inputs, training=True, return_attention_scores=True)
    assert_close(returned, weights)
    assert not np.allclose(first, output)
    assert not np.allclose(first, layer(*inputs, training=True))
    assert_close(first, built(name, dropout=0.5, seed=1, **quiet)(*inputs, training=True))


def test_it_drops_weights_and_scales_up_the_rest():
    value = np.tile(np.eye(200, dtype="float32"), (9, 1, 1))  # so that the mix is the weights
    for layer, inputs in (
        (ka.ScaledDotProductAttention(dropout=0.25), (normal(9, 200), value)),
        (ka.AttentionPooling(dropout=0.25), (value,)),
    ):
        mix, weights = layer(*inputs, training=True, return_attention_scores=True)
        assert_close(mix, np.where(mix > 0, weights / 0.75, 0))
        assert np.mean(mix == 0) == pytest.approx(0.25, abs=0.04)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_the_hash_looks_like_independent_draws(rate):
    layer, n = ka.HashedDropout(rate, seed=0), 512
    draw = tf.function(lambda: layer(tf.ones((n, n)), training=True), jit_compile=True)
    x, later = (((draw().numpy() == 0) - rate) / np.sqrt(rate * (1 - rate)) for _ in range(2))
    corners = x[::2, ::2] * x[1::2, ::2] * x[::2, 1::2] * x[1::2, 1::2]
    for product in (
        x,
        x * later,
        x * np.roll(x, 1, 0),
        x * np.roll(x, 1, 1),
        np.triu(x * x.T, 1),
        corners,
    ):
        assert abs(product.mean()) < 4.5 / np.sqrt(product.size)
    for axis in (0, 1):
        assert x.mean(axis).std() * np.sqrt(n) == pytest.approx(1, abs=0.15)
    between_rows = (x @ x.T / np.sqrt(n))[np.triu_indices(n, 1)]
    assert between_rows.std() == pytest.approx(1, abs=0.02)
    assert np.abs(between_rows).max() < 7
