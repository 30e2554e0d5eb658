"""The scores, of (batch, heads, queries, width) against (batch, heads, keys, width)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from keras import ops

from keras_attention._arguments.checks import refuse_shape
from keras_attention._backend.modes import is_for_xla, is_traced, on_tensorflow
from keras_attention._backend.portable import project
from keras_attention._backend.tensors import Tensor, dtype_of, same_shape, widen
from keras_attention._core.heads import dot_products, grouped_matmul, regroup, turn
from keras_attention._core.problem import WHOLE, Score, tensor
from keras_attention._core.substitution import substituted

MOST_HIDDEN_ELEMENTS = 2**24


@dataclass(frozen=True)
class DotProduct(Score):
    """q·k."""

    TILE = (256, 256, 2**18)
    is_dot_product = True

    def __call__(self, query: Tensor, key: Tensor) -> Tensor:
        return widen(dot_products(query, key))

    def scaled(self, query: Tensor, factor: Tensor) -> tuple[Score, Tensor]:
        return self, query * ops.convert_to_tensor(factor, dtype_of(query))

    def pullback(self, query: Tensor, key_heads: int) -> Callable[..., list[Tensor]]:
        turned = turn(regroup(query, key_heads))  # once for all keys

        def gradients(key: Tensor, of_scores: Tensor) -> list[Tensor]:
            of_scores = ops.cast(of_scores, dtype_of(key))
            return [grouped_matmul(of_scores, key), turned @ regroup(of_scores, key_heads)]

        return gradients


@dataclass(frozen=True)
class Additive(Score):
    """vᵀ tanh(q + k)."""

    TILE = (64, 64, 2**19)
    vector: Tensor = tensor(WHOLE)

    def __call__(self, query: Tensor, key: Tensor) -> Tensor:
        if on_tensorflow() and not is_traced() and query.shape[2] > 1:
            # The tanh is `units` times larger than the scores. In parts, a map that fits is made.
            half = query.shape[2] // 2
            if math.prod(query.shape) * key.shape[2] > MOST_HIDDEN_ELEMENTS:
                parts = query[:, :, :half], query[:, :, half:]
                return ops.concatenate([self(part, key) for part in parts], axis=2)
        if query.shape[2] == 1:  # XLA would copy an expanded key for every step of a decoder
            hidden = ops.tanh(query + key)
            if is_for_xla():  # which fuses these; elsewhere a product makes fewer passes
                return ops.expand_dims(ops.sum(hidden * self.vector, axis=-1), 2)
            return ops.expand_dims(project(hidden, self.vector), 2)
        hidden = ops.tanh(ops.expand_dims(query, 3) + ops.expand_dims(key, 2))
        return ops.sum(hidden * self.vector, axis=-1)

    def scaled(self, query: Tensor, factor: Tensor) -> tuple[Score, Tensor]:
        return Additive(self.vector * factor), query

    def numbers_per_pair(self, width: int) -> int:
        return width


@dataclass(frozen=True)
class OwnScore(Score):
    """A layer's `score` method, which has no heads axis."""

    TILE = (128, 128, 2**19)
    calls_a_layer = True
    weights: tuple[Tensor, ...] = tensor(WHOLE)
    factor: Tensor | None = tensor(WHOLE)
    layer: Any = None

    def __call__(self, query: Tensor, key: Tensor) -> Tensor:
        with substituted(self.layer, self.weights):
            scores = self.layer.score(ops.squeeze(query, 1), ops.squeeze(key, 1))
        expected = (query.shape[0], query.shape[2], key.shape[2])
        if not same_shape(tuple(scores.shape), expected):
            rule = f"have shape (batch, queries, keys), here {expected}"
            refuse_shape("score(query, key)", rule, scores.shape)
        scores = ops.cast(ops.expand_dims(scores, 1), dtype_of(query))
        return scores if self.factor is None else scores * self.factor

    def scaled(self, query: Tensor, factor: Tensor) -> tuple[Score, Tensor]:
        return replace(self, factor=ops.convert_to_tensor(factor, dtype_of(query))), query

    def numbers_per_pair(self, width: int) -> int:
        return width  # as if it formed every pair of vectors
