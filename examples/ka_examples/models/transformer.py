"""A pre-norm Transformer (Vaswani et al., 2017) with rotary positions and tied embeddings."""

from typing import Any

import keras
from keras import layers, ops

import keras_attention as ka


def build(
    vocabulary_size: int, *, width: int, depth: int, heads: int, dropout: float, scale: Any
) -> keras.Model:
    """(source ids, target ids) to the logits of each next token."""
    source = keras.Input((None,), dtype="int32", name="source")
    target = keras.Input((None,), dtype="int32", name="target")
    source_mask = ops.not_equal(source, 0)
    embedding = layers.ReversibleEmbedding(
        vocabulary_size,
        width,
        embeddings_initializer=keras.initializers.RandomNormal(stddev=width**-0.5),
        name="embedding",
    )

    def drop(x: Any) -> Any:
        return ka.HashedDropout(dropout)(x)

    def norm(x: Any, name: str) -> Any:
        return layers.RMSNormalization(name=f"{name}_norm")(x)

    def attend(x: Any, memory: Any, name: str, **masks: Any) -> Any:
        """Self-attention if there is no `memory`. Positions matter within a sentence only."""
        attention = ka.MultiHeadAttention(
            heads,
            width // heads,
            use_bias=False,
            scale=scale,
            rotary_base=1000.0 if memory is None else None,
            implementation="plain",
            name=name,
        )
        query = norm(x, name)
        return x + drop(attention(query, query if memory is None else memory, **masks))

    def feed_forward(x: Any, name: str) -> Any:
        hidden = layers.Dense(3 * width, activation="relu", name=f"{name}_in")(norm(x, name))
        return x + drop(layers.Dense(width, name=f"{name}_out")(hidden))

    x = drop(embedding(source) * width**0.5)
    for i in range(depth):
        x = attend(x, None, f"encoder_{i}_self", value_mask=source_mask)
        x = feed_forward(x, f"encoder_{i}_feed")
    memory = norm(x, "encoder")

    # The target's padding comes last, so the causal mask already hides it.
    y = drop(embedding(target) * width**0.5)
    for i in range(depth):
        y = attend(y, None, f"decoder_{i}_self", use_causal_mask=True)
        y = attend(y, memory, f"decoder_{i}_cross", value_mask=source_mask)
        y = feed_forward(y, f"decoder_{i}_feed")
    logits = embedding(norm(y, "decoder"), reverse=True)
    return keras.Model((source, target), logits, name="transformer")
