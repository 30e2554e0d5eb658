"""The two built-in scores, on (batch, heads, length, width) tensors."""

from keras import ops

from keras_attention._core.heads import grouped_matmul
from keras_attention._core.tensors import Tensor


def dot_scores(query: Tensor, key: Tensor) -> Tensor:
    """q·k."""
    return grouped_matmul(query, ops.transpose(key, (0, 1, 3, 2)))


def additive_scores(query: Tensor, key: Tensor, vector: Tensor) -> Tensor:
    """vᵀ tanh(q + k)."""
    hidden = ops.tanh(ops.expand_dims(query, 3) + ops.expand_dims(key, 2))
    return ops.sum(hidden * vector, axis=-1)


def pair_scores(query: Tensor, key: Tensor, vector: Tensor | None) -> Tensor:
    """The additive score if there is a `vector`, else the dot product."""
    return dot_scores(query, key) if vector is None else additive_scores(query, key, vector)
