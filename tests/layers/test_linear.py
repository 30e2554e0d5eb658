"""`LinearAttention`. The recurrence itself is tested in core/test_linear.py."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_attention as ka
from tests import reference
from tests.generation import models
from tests.helpers import (
    BATCH,
    LINEAR_LAYERS,
    WIDTH,
    assert_close,
    assert_gradients_match_differences,
    normal,
    padding,
    randomize,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("small_chunks")
every_layer = pytest.mark.parametrize("name", LINEAR_LAYERS)
LENGTH = 13
X = normal(BATCH, LENGTH, WIDTH)


def built(name="linear", **options):
    layer = LINEAR_LAYERS[name](**options)
    layer.build((None, None, WIDTH))
    randomize(layer)
    if layer.decay:  # slow enough that a fault between chunks shows
        layer.log_rate.assign_sub(np.full(layer.num_heads, 3.0))
    return layer


@every_layer
def test_the_output_the_weights_and_the_gradients_are_the_formula_s(name):
    layer, x = built(name, dtype="float64", output_shape=(2, 3)), X.astype("float64")
    expected, mixes, values = reference.linear_layer(layer, x)
    output, weights = layer(x, return_attention_scores=True)
    assert_close(output, expected, 1e-9)
    assert_close(np.einsum("bhqk,bkhw->bqhw", weights, values), mixes, 1e-9)
    assert not np.triu(weights, 1).any()
    _, *gradients = with_gradients(layer, [x], layer.weights)
    assert_gradients_match_differences(
        gradients, lambda xs: reference.linear_layer(layer, xs[0], xs[1:])[0], [x, *layer.weights]
    )


@every_layer
@pytest.mark.parametrize("how", ["by name", "by Keras"])
def test_padded_and_packed_documents_equal_each_alone(name, how):
    layer, ids = built(name), np.array([[0] * 5 + [1] * 2 + [0] * 6] * BATCH)
    real = padding([13, 10, 0], LENGTH) & ~padding([0, 3, 0], LENGTH)

    def call(x):
        if how == "by name":
            return layer(x, mask=real, segment_ids=ids)
        x._keras_mask = tf.constant(real)
        return layer(x, segment_ids=tf.constant(ids))

    x = np.where(real[..., None], X, np.nan)
    output, *gradients = with_gradients(call, [x], layer.weights)
    expected = np.zeros(X.shape)
    for b, start, stop in [(0, 0, 5), (0, 5, 7), (0, 7, 13), (1, 3, 5), (1, 5, 7), (1, 7, 10)]:
        expected[b, start:stop] = reference.linear_layer(layer, X[b : b + 1, start:stop])[0]
    assert_close(output, expected, 1e-4)
    assert_close(output._keras_mask, real)
    assert all(np.isfinite(x).all() for x in gradients)


def test_a_functional_model_keeps_the_mask_beside_segment_ids():
    x, ids = keras.Input((None, WIDTH)), keras.Input((None,), dtype="int32")
    layer, real = built(), ~padding([0, 3, 5], LENGTH)
    model = keras.Model([x, ids], layer(layers.Masking(7.0)(x), segment_ids=ids))
    output = model([np.where(real[..., None], X, 7.0), np.zeros(real.shape, "int32")])
    assert_close(output, layer(X, mask=real))
    assert model.output._keras_mask is not None


def test_ragged_input():
    layer, lengths = built(), [13, 4, 0]
    output = layer(tf.RaggedTensor.from_tensor(X, lengths))
    assert output.row_lengths().numpy().tolist() == lengths
    assert_close(output.to_tensor(), layer(X, mask=padding(lengths, LENGTH)))


def test_single_steps_keep_their_shapes_and_never_fill_the_cache():
    layer = built()
    step, cache = tf.function(layer.step, autograph=False), layer.init_cache(BATCH, 2)
    for t in range(LENGTH):
        output, cache = step(X[:, t], cache)
    assert_close(output, reference.linear_layer(layer, X)[0][:, -1], 1e-4)
    assert step.experimental_get_tracing_count() == 1


def test_a_generator_uses_its_step_in_a_hybrid_model():
    x = models.embed(tokens := models.ids(), mask_zero=True)
    x = layers.Add()([x, ka.LinearAttention(2, 3, name="linear")(x)])
    latent = ka.LatentAttention(2, 3, latent_dim=5, rotary_dim=2, use_sinks=True, name="latent")
    # Positions that are no count, so a step that left them out would be wrong.
    x = x + latent(x, x, use_causal_mask=True, positions=tokens)
    model = models.sharp(models.finish(tokens, x))
    generator = ka.Generator(model, None, pad_id=0)
    expected = models.by_definition(model, models.PROMPTS, None, 5)
    models.assert_same(generator(models.PROMPTS, 5), expected)
    ways, ran_again = models.summary(generator)
    assert (ways["linear"], ways["latent"], ran_again) == ("by its own step", models.CACHE, False)


def test_a_fresh_layer_s_heads_remember_from_a_thousand_positions_down_to_ten():
    layer = ka.LinearAttention(3, 2)
    layer.build(X.shape)
    assert 1 / np.logaddexp(0, layer.decay_bias)[:, 0] == pytest.approx([1000, 100, 10], 1e-4)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: ka.LinearAttention(4, 2, num_key_heads=3), "must divide `num_heads`"),
        (lambda: ka.LinearAttention(4, 2, decay=True), '"head", "channel" or None'),
        (lambda: ka.LinearAttention(4, 2, conv_size=1), "or None for no convolution"),
        (lambda: ka.LinearAttention(4, 2, scale="learned"), "a positive number, True or False"),
        (lambda: ka.LinearAttention(4, 2).init_cache(1, 4), "needs a built layer"),
        (lambda: built()(X, X), "takes one sequence"),
        (lambda: built()(X[..., :3]), "the width that the layer was built for"),
        (lambda: built()(X[:, 0]), r"\(batch, length, width\)"),
        (lambda: built()(X, mask=padding([1, 2, 3], 5)), "one entry for each position"),
        (lambda: built()(X, segment_ids=X[..., 0]), "must be integers"),
        (lambda: built().step(X, built().init_cache(1)), "`cache` must hold tensors of the shapes"),
    ],
)
def test_refusals(use, message):
    with pytest.raises(ValueError, match=message):
        use()
