"""Small models that each ask one question of an encoder or of a score."""

from typing import Any

import keras
from keras import layers, ops

import keras_attention as ka


def recall(encoder: keras.Model, vocabulary_size: int, length: int) -> keras.Model:
    """(source ids, positions) to the logits of the symbol at each position.

    `encoder` gives one vector for the source and never sees the positions. Each is answered from
    that vector alone, so there is no decoder to favour one end.
    """
    source = keras.Input((None,), dtype="int32", name="source")
    positions = keras.Input((None,), dtype="int32", name="positions")
    hidden = layers.Dense(256, activation="relu")(encoder(source))
    answers = layers.EinsumDense("bd,dpv->bpv", (length, vocabulary_size), bias_axes="pv")(hidden)
    asked = ops.einsum("bqp,bpv->bqv", ops.one_hot(positions, length), answers)
    return keras.Model((source, positions), asked)


def lookup(score: str, d: int, symbols: int, width: int = 32) -> keras.Model:
    """(keys, values, asked keys) to the logits of the value that stands beside each asked key.

    Every score has two projections to d, and starts with components of unit variance.
    """
    keys, values, asked = (keras.Input((None,), dtype="int32") for _ in range(3))

    def embed(ids: Any) -> Any:
        unit = keras.initializers.RandomNormal(stddev=1.0)
        return layers.Embedding(symbols, width, embeddings_initializer=unit)(ids)

    query, key, value = embed(asked), embed(keys), embed(values)
    if score == "additive":
        attention = ka.BahdanauAttention(
            d, use_bias=False, kernel_initializer="lecun_normal", implementation="plain"
        )
    else:
        attention = ka.ScaledDotProductAttention(scale=score == "scaled")
        query, key = (
            layers.Dense(d, use_bias=False, kernel_initializer="lecun_normal")(x)
            for x in (query, key)
        )
    return keras.Model((keys, values, asked), layers.Dense(symbols)(attention(query, value, key)))
