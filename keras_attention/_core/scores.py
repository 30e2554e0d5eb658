"""The two built-in scores, on (batch, heads, length, width) tensors."""

import math

from keras import ops

from keras_attention._core.heads import grouped_matmul
from keras_attention._core.tensorflow_ops import is_traced, on_tensorflow
from keras_attention._core.tensors import Tensor

MOST_HIDDEN_ELEMENTS = 2**24


def dot_scores(query: Tensor, key: Tensor) -> Tensor:
    """q·k."""
    return grouped_matmul(query, ops.transpose(key, (0, 1, 3, 2)))


def additive_scores(query: Tensor, key: Tensor, vector: Tensor) -> Tensor:
    """vᵀ tanh(q + k)."""
    if on_tensorflow() and not is_traced() and query.shape[2] > 1:
        # The tanh is `units` times larger than the scores. In parts, a map that fits can be made.
        half = query.shape[2] // 2
        if math.prod(query.shape) * key.shape[2] > MOST_HIDDEN_ELEMENTS:
            parts = query[:, :, :half], query[:, :, half:]
            return ops.concatenate([additive_scores(x, key, vector) for x in parts], axis=2)
    hidden = ops.tanh(ops.expand_dims(query, 3) + ops.expand_dims(key, 2))
    return ops.sum(hidden * vector, axis=-1)


def pair_scores(query: Tensor, key: Tensor, vector: Tensor | None) -> Tensor:
    """The additive score if there is a `vector`, else the dot product."""
    return dot_scores(query, key) if vector is None else additive_scores(query, key, vector)
