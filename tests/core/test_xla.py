"""Every trainable option, under XLA with unknown shapes, after its graph was traced without XLA."""

import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from tests.helpers import Distance, assert_close, normal, padding, randomize, with_gradients

SIGNATURE = [tf.TensorSpec((None, None, 8)), tf.TensorSpec((None, None), tf.bool)]
HEADS = {"qk_norm": True, "use_gate": True, "num_key_value_heads": 1}
LAYERS = {
    "multi_head": lambda **options: ka.MultiHeadAttention(2, 4, **options),
    "norms and gate": lambda **options: ka.MultiHeadAttention(2, 4, **HEADS, **options),
    "bahdanau": lambda **options: ka.BahdanauAttention(3, **options),
    "luong": ka.LuongAttention,
    "own score": Distance,
}


def assert_xla_agrees_with_eager(layer, **arguments):
    def results(x, mask):
        return with_gradients(
            lambda x: layer(x, x, value_mask=mask, **arguments), [x], layer.trainable_weights
        )

    layer.build((None, None, 8), (None, None, 8))
    randomize(layer)
    inputs = normal(2, 9, 8), padding([9, 4], 9)
    expected = results(*inputs)
    assert all(np.any(x) for x in (*expected[:3], expected[-1]))
    compiled = tf.function(results, SIGNATURE, jit_compile=True, autograph=False)
    assert_close(compiled(*inputs), expected, 1e-4)


def test_a_learned_scale_with_an_offset(small_tiles):
    layer = ka.MultiHeadAttention(2, 4, scale="learned", implementation="tiled")
    assert_xla_agrees_with_eager(layer, use_causal_mask=True, query_offset=100)
    assert len(small_tiles) == 2


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("scale", [True, "learned"])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("implementation", ["tiled", "auto"])
def test_trainable_options(name, scale, has_bias, implementation):
    bias = ka.RelativeBias(1, 8, 5) if has_bias else None
    layer = LAYERS[name](scale=scale, position_bias=bias, implementation=implementation)
    assert_xla_agrees_with_eager(layer, use_causal_mask=True, query_offset=2)


def test_a_graph_that_was_traced_for_no_compiler_can_be_compiled_later(small_tiles):
    layer, x = ka.ScaledDotProductAttention(implementation="tiled"), normal(2, 9, 8)
    graph = tf.function(lambda x: layer(x, x, use_causal_mask=True), SIGNATURE[:1], autograph=False)
    expected = graph(x)
    assert_close(tf.function(lambda x: graph(x), SIGNATURE[:1], jit_compile=True)(x), expected)
    assert len(small_tiles) == 1
