"""A pre-norm Transformer (Vaswani et al., 2017) with rotary positions and tied embeddings."""

from typing import Any

import keras
from keras import layers, ops

import keras_attention as ka


def build(
    vocabulary_size: int,
    *,
    width: int,
    depth: int,
    heads: int,
    dropout: float,
    scale: Any,
    quick: bool = False,
) -> keras.Model:
    """(source ids, target ids) to the logits of each next token.

    A `quick` model learns more in the same time. Its queries and keys are normalized, its ReLU is
    squared, each branch starts at zero, and its decoder has one block fewer. Its cross-attention
    knows positions too, so a word's translation is first sought near the word's own place.
    """
    source = keras.Input((None,), dtype="int32", name="source")
    target = keras.Input((None,), dtype="int32", name="target")
    embedding = layers.ReversibleEmbedding(
        vocabulary_size,
        width,
        embeddings_initializer=keras.initializers.RandomNormal(stddev=width**-0.5),
        mask_zero=True,
        name="embedding",
    )

    def drop(x: Any) -> Any:
        return ka.HashedDropout(dropout)(x)

    def norm(x: Any, name: str) -> Any:
        return layers.RMSNormalization(name=f"{name}_norm")(x)

    def join(x: Any, branch: Any, last: keras.Layer) -> Any:
        if quick:
            last.kernel.assign(ops.zeros_like(last.kernel))
        return x + drop(branch)

    def attend(x: Any, memory: Any, name: str, causal: bool = False) -> Any:
        """Self-attention if there is no `memory`."""
        attention = ka.MultiHeadAttention(
            heads,
            width // heads,
            use_bias=False,
            scale=scale,
            qk_norm=quick,
            rotary_base=1000.0 if quick or memory is None else None,
            implementation="plain",
            name=name,
        )
        query = norm(x, name)
        output = attention(query, query if memory is None else memory, use_causal_mask=causal)
        return join(x, output, attention.output_dense)

    def feed_forward(x: Any, name: str) -> Any:
        hidden = layers.Dense(3 * width, activation="relu", name=f"{name}_in")(norm(x, name))
        out = layers.Dense(width, name=f"{name}_out")
        return join(x, out(ops.square(hidden) if quick else hidden), out)

    x = drop(embedding(source) * width**0.5)
    for i in range(depth):
        x = attend(x, None, f"encoder_{i}_self")
        x = feed_forward(x, f"encoder_{i}_feed")
    memory = norm(x, "encoder")

    y = drop(embedding(target) * width**0.5)
    for i in range(max(1, depth - quick)):
        y = attend(y, None, f"decoder_{i}_self", causal=True)
        y = attend(y, memory, f"decoder_{i}_cross")
        y = feed_forward(y, f"decoder_{i}_feed")
    logits = embedding(norm(y, "decoder"), reverse=True)
    return keras.Model((source, target), logits, name="transformer")
