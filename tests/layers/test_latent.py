"""What is special to `LatentAttention`. It also goes through the tests of every query-key layer."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from tests import reference
from tests.helpers import WIDTH, assert_close, built, sequences, with_gradients


def largest_tensor(function, *arguments):
    graph = tf.function(function, autograph=False).get_concrete_function(*arguments).graph
    shapes = (x.shape for op in graph.get_operations() for x in op.outputs)
    return max(math.prod(shape) for shape in shapes if shape.is_fully_defined())


@pytest.mark.parametrize("steps", [1, 3])
def test_the_cache_holds_the_latent_alone_and_a_step_makes_nothing_larger(steps):
    layer = ka.LatentAttention(4, 16, latent_dim=12, rotary_dim=4)
    layer.build(*[(None, None, WIDTH)] * 2)
    cache = layer.init_cache(1, 4097)._replace(index=tf.constant([4097 - steps]))
    assert (cache.key.shape, cache.value) == ((1, 1, 4097, 12 + 4), None)
    assert largest_tensor(layer.step, tf.zeros((1, steps, WIDTH)), cache) == 4097 * (12 + 4)
    # A whole call does expand the keys, which this measure sees.
    query, value = tf.zeros((1, steps, WIDTH)), tf.zeros((1, 4097, WIDTH))
    assert largest_tensor(layer, query, value) == 4097 * 4 * (16 + 4)


@pytest.mark.parametrize("scale", [True, "learned"])
@pytest.mark.parametrize("query_latent_dim", [None, 6])
def test_the_folded_form_has_the_formula_s_numbers_and_the_call_s_gradients(
    scale, query_latent_dim
):
    layer = built("latent", scale=scale, query_latent_dim=query_latent_dim, dtype="float64")
    query, value = inputs = sequences("float64")
    found = layer.attend(query, layer.prepare(value), return_attention_scores=True)
    assert_close(found, reference.attention(layer, query, value), 1e-10)
    folded = with_gradients(lambda q, v: layer.attend(q, layer.prepare(v)), inputs, layer.weights)
    assert_close(folded, with_gradients(layer, inputs, layer.weights), 1e-10)


def test_scores_and_a_learned_scale_go_by_the_expanded_keys():
    layer = ka.LatentAttention(2, 5, latent_dim=21, rotary_dim=4, scale="learned")
    _, weights = layer(*sequences(), return_attention_scores=True)
    assert_close(np.exp(layer.get_weights()[-1]), 1 / 3)
    assert_close(tf.nn.softmax(layer.score(*sequences()) / 3), weights)


def test_the_effects_of_its_heads_add_up_to_its_output():
    inputs, batch = [keras.Input((None, WIDTH)) for _ in range(2)], list(sequences())
    model = keras.Model(inputs, built("latent", name="latent")(*inputs))
    effects = ka.inspection.head_effects(model, batch, lambda output: output)["latent"]
    assert_close(-effects.sum(axis=0), model(batch), 1e-4)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: built("latent", rotary_dim=3), "`rotary_dim` must be even"),
        (lambda: built("latent", latent_dim=0), "`latent_dim` must be an integer of at least 1"),
        (lambda: built("latent", rotary=ka.Rotary(width=6)), "at most 4"),
        (lambda: built("latent")(*sequences(), 2 * sequences()[1]), "takes no `key`"),
    ],
)
def test_refusals(use, message):
    with pytest.raises(ValueError, match=message):
        use()
