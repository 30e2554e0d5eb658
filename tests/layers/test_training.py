"""A gradient is right, or is refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka
from tests.helpers import WIDTH, assert_close, built, normal, padding, with_gradients

X = normal(2, 5, WIDTH)


@pytest.mark.parametrize("name", ["dot_tiled", "multi_head", "latent", "bahdanau", "coverage"])
def test_self_attention_needs_only_the_mask_of_its_keys(name):
    layer, real = built(name), padding([3, 3], 5)
    garbage = np.resize([np.nan, np.inf, 3e38], X.shape)

    def results(x, **mask):
        return with_gradients(lambda x: layer(x, x, **mask)[:, :3], [x], layer.trainable_weights)

    output, of_input, *of_weights = results(np.where(real[..., None], X, garbage), value_mask=real)
    assert_close([output, of_input[:, :3], *of_weights], results(X[:, :3]), 1e-4)


def test_a_query_that_is_no_key_still_attends():
    layer, real = built("multi_head"), padding([3, 3], 5)
    assert_close(layer(X, X, value_mask=real), layer(X, X[:, :3]))


RANDOM = {
    "attention": lambda: ka.MultiHeadAttention(2, 3, dropout=0.5),
    "noise": lambda: ka.MonotonicAttention(3),
    "cell": lambda: ka.AttentionRNN(layers.GRUCell(3, dropout=0.5), ka.LuongAttention()),
}


@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_remat_refuses_to_draw_again(name, mode):
    (layer := RANDOM[name]())(X, X)

    def gradients():
        return with_gradients(keras.remat(lambda x: layer(x, x, training=True)), [X])

    with pytest.raises(ValueError, match="remat"):
        (tf.function(gradients, autograph=False) if mode == "graph" else gradients)()


def test_remat_without_dropout_gives_the_plain_gradients():
    layer = built("multi_head")

    def call(x):
        return layer(x, x, training=True)

    found = with_gradients(keras.remat(call), [X], layer.trainable_weights)
    assert_close(found, with_gradients(call, [X], layer.trainable_weights))


@pytest.mark.parametrize("in_a_decoder", [False, True])
def test_hard_choices_are_not_differentiated_unasked(in_a_decoder):
    attention = ka.MonotonicAttention(3)
    layer = ka.AttentionRNN(layers.GRUCell(3), attention) if in_a_decoder else attention
    hard = layer(X, X)
    with pytest.raises(ValueError, match="`training=True`"):
        with_gradients(layer, [X, X])
    assert_close(with_gradients(lambda x: layer(x, x, training=False), [X])[0], hard)
    found = with_gradients(lambda x: layer(x, x, training=True), [X], [attention.score_vector])
    assert np.any(found[-1])


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_gradients_that_sum_over_all_positions_are_close_in_bfloat16(mode):
    x, upstream = normal(2, 768, 16), 1 + normal(2, 768, 16, seed=1)

    def gradients(dtype):
        keras.utils.set_random_seed(0)
        layer = ka.MultiHeadAttention(2, 8, scale="learned", dtype=dtype)
        layer.build(x.shape, x.shape)
        wanted = [layer.output_dense.bias, layer.value_dense.bias, layer.learned_scale.log_scale]

        def run():
            with tf.GradientTape() as tape:
                output = ops.cast(layer(x, x, use_causal_mask=True), "float32")
                loss = ops.sum(output * upstream + output**2)
            return tape.gradient(loss, wanted)

        return (tf.function(run, autograph=False) if mode == "graph" else run)()

    for found, exact in zip(gradients("mixed_bfloat16"), gradients("float32"), strict=True):
        assert np.abs(found - exact).max() < 0.03 * np.abs(exact).max()


PATTERNS = {
    "prefix": (lambda q, k: (k <= q) | (k < 3), False),
    "chunks": (lambda q, k: (k // 2 <= q // 2) & (k > q - 3), False),
    "causal": (lambda q, k: (k <= q) & ((q - k) % 2 == 0), True),
    "window": (lambda q, k: ops.abs(q - k) < 2, True),
    "blocks": (lambda q, k: q // 2 == k // 2, True),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_that_looks_ahead_cannot_be_stepped(name):
    allows, steps = PATTERNS[name]

    class Pattern(ka.PositionBias):
        def bias(self, query, key):
            return ops.where(allows(query, key), 0.0, -np.inf)

    layer = built("dot", position_bias=Pattern())

    def step(x):
        return layer.step(x, layer.init_cache(2, 5))[0]

    if steps:
        assert_close(step(X), layer(X, X, use_causal_mask=True))
        return
    with pytest.raises(ValueError, match="Pattern lets some queries attend to later keys"):
        step(X)
    assert np.isnan(tf.function(step, jit_compile=True, autograph=False)(X)).all()
