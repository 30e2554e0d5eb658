"""Models on Keras's own attention layers, as their users write them."""

import keras
import numpy as np
from keras import layers

from tests.helpers import randomize

WIDTH = 8
IDS = np.array([[3, 1, 4, 1, 5, 9], [2, 6, 5, 0, 0, 0], [0, 0, 7, 8, 0, 3], [1, 0, 0, 0, 0, 0]])
register = keras.saving.register_keras_serializable(package="stock")


def embedded(ids):
    return layers.Embedding(10, WIDTH, mask_zero=True)(ids)


@register
class Block(layers.Layer):
    """It makes its layers in `__init__`, and holds one in a list."""

    def __init__(self, dropout=0.0, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True
        self.attention = layers.MultiHeadAttention(2, 3, dropout=dropout, name="self")
        self.more = [
            layers.GroupQueryAttention(3, 4, 2, name="grouped"),
            layers.LayerNormalization(),
        ]

    def build(self, shape):
        self.gain = self.add_weight(shape=(), name="gain")
        self.attention.build(shape, shape)
        self.more[0].build(shape, shape)
        self.more[1].build(shape)

    def call(self, x):
        y = self.more[0](x, x, use_causal_mask=True)
        return self.more[1](x + self.gain * self.attention(y, x))


@register
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embed = layers.Embedding(10, WIDTH, mask_zero=True)
        self.blocks = {"first": Block(name="first"), "second": Block(0.1, name="second")}
        self.seen = keras.metrics.Mean(name="seen")

    def build(self, shape):
        self.embed.build(shape)
        for block in self.blocks.values():
            block.build((*shape, WIDTH))

    def call(self, ids):
        return self.blocks["second"](self.blocks["first"](self.embed(ids)))


def classifier(make=None, **given):
    """What the pooling averages over depends on which masks are left."""
    x = embedded(ids := keras.Input((None,), dtype="int32"))
    y = (make or (lambda: layers.MultiHeadAttention(2, 3, name="self")))()(x, x, **given)
    y, *weights = y if isinstance(y, tuple) else (y,)
    normed = layers.LayerNormalization()(layers.Add()([x, y]))
    pooled = [layers.GlobalAveragePooling1D()(z) for z in (normed, x, y)]
    return keras.Model(ids, [y, *pooled, *weights])


def nested(share_with_inner=False):
    """A functional model in a Sequential in another, and a layer that is called twice."""
    shared, inner = layers.MultiHeadAttention(2, 3, name="shared"), keras.Input((None, WIDTH))
    attention = shared if share_with_inner else layers.MultiHeadAttention(2, 3)
    inner = keras.Model(inner, attention(inner, inner) * 2, name="inner")
    x = keras.Sequential([Block(name="block"), inner], name="stack")
    ids = keras.Input((None,), dtype="int32")
    y = x(embedded(ids))
    return keras.Model(ids, shared(shared(y, y), y[:, ::2]))


def sequential():
    return keras.Sequential(
        [keras.Input((None,), dtype="int32"), layers.Embedding(10, WIDTH, mask_zero=True), Block()]
    )


def trained(make):
    model = make()
    model(IDS)
    return randomize(model)
