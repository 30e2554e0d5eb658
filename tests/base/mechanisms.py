"""Mechanisms and steps as users write them, on the public interface alone."""

import keras
import numpy as np
from keras import layers, ops

import keras_attention as ka
from tests.generation import models

register = keras.saving.register_keras_serializable(package="mechanisms")
HEADS, HEAD_WIDTH = 4, 6


def to_heads(x):
    batch, length, width = ops.shape(x)
    return ops.swapaxes(ops.reshape(x, (batch, length, width // HEAD_WIDTH, HEAD_WIDTH)), 1, 2)


@register
class SharedKeys(ka.AttentionBase):
    """Two key heads that also serve as values, rotary positions, and sublayers built late."""

    def __init__(self, width=5, **kwargs):
        super().__init__(num_heads=HEADS, scale=True, uses_positions=True, **kwargs)
        self.width, self.rotary = width, ka.Rotary(50.0)
        self.to_query, self.to_key = layers.Dense(HEADS * HEAD_WIDTH), layers.Dense(2 * HEAD_WIDTH)
        self.to_output = layers.Dense(width)

    def project_query(self, query, positions):
        return self.rotary(to_heads(self.to_query(query)), positions)

    def project_memory(self, key, value, positions):
        return self.rotary(to_heads(self.to_key(key)), positions), None

    def project_output(self, mix, query):
        return self.to_output(super().project_output(mix, query))

    def get_config(self):
        return {**super().get_config(), "width": self.width}

    def numpy_scores(self, query, key):
        return query @ key.swapaxes(-1, -2)


@register
class Distances(SharedKeys):
    def build(self, query_shape, value_shape, key_shape=None):
        self.sharpness = self.add_weight(shape=(HEADS, 1, 1), initializer="ones")
        super().build(query_shape, value_shape, key_shape)

    def score_heads(self, query, key):
        return -self.sharpness * ops.sum(ops.square(query[:, :, :, None] - key[:, :, None]), -1)

    def numpy_scores(self, query, key):
        return -self.sharpness.numpy() * ((query[:, :, :, None] - key[:, :, None]) ** 2).sum(-1)


def by_formula(layer, query, value, allowed):
    """The output and the weights of those two, in NumPy."""

    def dense(part, x):
        return x @ part.kernel.numpy().astype(float) + part.bias.numpy()

    def rotated_heads(x):
        x = x.reshape(*x.shape[:2], -1, HEAD_WIDTH).swapaxes(1, 2)
        angles = np.arange(x.shape[2])[:, None] * 50.0 ** (-np.arange(3) / 3)
        turned = (x[..., :3] + 1j * x[..., 3:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    heads = rotated_heads(dense(layer.to_query, query))
    keys = np.repeat(rotated_heads(dense(layer.to_key, value)), 2, axis=1)
    weights = np.exp(layer.numpy_scores(heads, keys) / HEAD_WIDTH**0.5) * allowed
    weights /= weights.sum(-1, keepdims=True)
    mix = (weights @ keys).swapaxes(1, 2).reshape(*query.shape[:2], -1)
    return dense(layer.to_output, mix), weights


class RunningMean(layers.Layer):
    """The mean of the real positions so far, which declares its step."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def build(self, input_shape):
        self.width = input_shape[-1]

    def call(self, x, mask=None):
        return self.step(x, self.init_cache(ops.shape(x)[0], None), mask)[0]

    def init_cache(self, batch_size, max_length):
        return ops.zeros((batch_size, 1, self.width)), ops.zeros((batch_size, 1, 1))

    def step(self, x, cache, mask=None):
        real = ops.ones_like(x[..., :1]) if mask is None else ops.cast(mask, x.dtype)[..., None]
        total, count = cache[0] + ops.cumsum(x * real, 1), cache[1] + ops.cumsum(real, 1)
        return total / ops.maximum(count, 1), (total[:, -1:], count[:, -1:])


def language_model(mean=RunningMean):
    x = models.embed(tokens := models.ids(), mask_zero=True)
    x = layers.Add()([x, mean(name="mean")(x)])
    x = layers.Add()([x, SharedKeys(models.WIDTH, name="mine")(x, x, use_causal_mask=True)])
    return models.finish(tokens, x)
