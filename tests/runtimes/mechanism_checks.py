"""Linear and latent attention, sinks and positions, under another backend."""

import sys

import keras
import numpy as np
from keras import layers, ops

import keras_attention as ka
from keras_attention._core.linear import chunked
from tests import reference
from tests.generation import models as decoding
from tests.helpers import LINEAR_LAYERS, WIDTH, built, in_steps, normal, padding, randomize

assert keras.backend.backend() == sys.argv[1]
chunked.LONGEST_CHUNK = 4


def assert_close(actual, expected):
    np.testing.assert_allclose(ops.convert_to_numpy(actual), expected, atol=1e-4, equal_nan=False)


def compiled(function):
    """Uncompiled, JAX compiles each operation apart, which takes far longer."""
    if sys.argv[1] != "jax":
        return function
    import jax

    return jax.jit(function)


def assert_steps(layer, expected, **by_position):
    found = in_steps(compiled(layer.step), layer.init_cache(2, 9), x, [8, 9], **by_position)
    assert_close(found, expected)


# Against the formulas: whole, by steps, and as the second of two documents after padding.
x, symbol = normal(2, 9, WIDTH), keras.Input((None, WIDTH))
real, ids = ~padding([2, 0], 14), np.array([[0] * 5 + [1] * 9])
packed = np.where(real[..., None], np.concatenate([x[:, :5], x], axis=1), np.nan)
for name in ("linear", "linear_channels"):
    layer = LINEAR_LAYERS[name]()
    model = randomize(keras.Model(symbol, layer(symbol, mask=symbol[..., 0] < 9, segment_ids=ids)))
    expected, _, _ = reference.linear_layer(layer, x)
    assert_close(model.predict_on_batch(packed)[:, 5:], expected)
    assert_steps(layer, expected)

rotary, at = ka.Rotary(9.0, sections=(1, 1)), np.random.default_rng(0).integers(30, size=(2, 9, 2))
layer = built("latent", rotary=rotary, use_sinks=True)
expected, _ = reference.attention(
    layer, x, x, weights=layer.get_weights(), causal=True, positions=at
)
assert_close(compiled(lambda x: layer(x, x, use_causal_mask=True, positions=at))(x), expected)
assert_steps(layer, expected, positions=at)


# A block of one's own has Keras work out its shapes, with symbols for the unknown sizes.
class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.linear = ka.LinearAttention(2, 3)

    def call(self, x):
        return self.linear(x)


assert Block()(symbol).shape == (None, None, WIDTH)

# A hybrid model trains every weight, and generates from its caches.
h = decoding.embed(tokens := decoding.ids(), mask_zero=True)
h = layers.Add()([h, ka.LinearAttention(2, 3, name="linear")(h)])
latent = ka.LatentAttention(2, 3, latent_dim=5, rotary_dim=2, use_sinks=True, name="latent")
model = decoding.sharp(decoding.finish(tokens, h + latent(h, h, use_causal_mask=True)))
model.compile("adam", "mse")
before = [w.copy() for w in model.get_weights()]
model.train_on_batch(decoding.SOURCE, np.ones((3, 5, decoding.VOCABULARY)))
for weight, old in zip(model.weights, before, strict=True):
    assert 1e-4 < np.abs(weight.numpy() - old).max() < 1, weight.path

if sys.argv[1] == "torch":  # on JAX the trials would take a minute, and its steps are checked above
    generator, prompts = ka.Generator(model, None, pad_id=0), decoding.PROMPTS[:1]
    expected = decoding.by_definition(model.predict_on_batch, prompts, None, 3)
    decoding.assert_same(generator(prompts, 3), expected)
    ways, ran_again = decoding.summary(generator)
    assert (ways["linear"], ways["latent"], ran_again) == ("by its own step", decoding.CACHE, False)
