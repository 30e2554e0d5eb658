"""A GRU encoder and a GRU decoder, with attention or with one fixed vector."""

from typing import Any

import keras
from keras import layers, ops

import keras_attention as ka


def build(
    vocabulary_size: int,
    attention: ka.AttentionBase | None,
    *,
    width: int,
    units: int,
    dropout: float,
    bidirectional: bool = True,
) -> keras.Model:
    """(source ids, target ids) to the logits of each next token. `width` is the embeddings'."""
    source = keras.Input((None,), dtype="int32", name="source")
    target = keras.Input((None,), dtype="int32", name="target")
    embedding = layers.ReversibleEmbedding(
        vocabulary_size,
        width,
        embeddings_initializer=keras.initializers.RandomNormal(stddev=width**-0.5),
        mask_zero=True,
        name="embedding",
    )

    def embed(ids: Any) -> Any:
        return ka.HashedDropout(dropout)(layers.Rescaling(width**0.5)(embedding(ids)))

    results = {"return_sequences": True, "return_state": True}
    if bidirectional:
        encoder = layers.Bidirectional(layers.GRU(units // 2, **results), name="encoder")
    else:
        encoder = layers.GRU(units, **results, name="encoder")
    # On a GPU, cuDNN refuses a row that is masked whole, so such a row is filled with a token.
    words = ops.where(ops.any(source, axis=1, keepdims=True), source, 1)
    memory, *last_states = encoder(embed(words))
    summary = layers.Concatenate(name="summary")(last_states)
    state = layers.Dense(units, activation="tanh", name="first_state")(summary)

    previous = embed(target)
    if attention is None:
        # Cho et al. (2014): every step gets the same context, the summary of the whole source.
        context = ops.ones_like(previous[:, :, :1]) * ops.expand_dims(summary, 1)
        decoder = layers.GRU(units, return_sequences=True, name="decoder")
        decoded = decoder(ops.concatenate([previous, context], axis=-1), initial_state=state)
        decoded = ops.concatenate([decoded, context], axis=-1)
    else:
        # Bahdanau et al. (2014): every step takes its own weighted average of the source.
        decoder = ka.AttentionRNN(layers.GRUCell(units), attention, name="decoder")
        decoded = decoder(previous, memory, initial_state=[state])

    features = ka.HashedDropout(dropout)(ops.concatenate([decoded, previous], axis=-1))
    features = layers.Dense(width, name="readout")(features)
    features = layers.RMSNormalization(name="readout_norm")(features)
    return keras.Model((source, target), embedding(features, reverse=True), name="recurrent")
