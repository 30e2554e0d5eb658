"""The scores, of (batch, heads, queries, width) against (batch, heads, keys, width)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from keras import ops

from keras_attention._backend.modes import is_for_xla, is_traced, on_tensorflow
from keras_attention._backend.portable import project
from keras_attention._backend.tensors import Tensor, dtype_of, widen
from keras_attention._core.heads import dot_products, grouped_matmul, regroup, transposed
from keras_attention._core.problem import WHOLE, Score, tensor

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
        flipped = transposed(regroup(query, key_heads))  # once for all keys

        def gradients(key: Tensor, of_scores: Tensor) -> list[Tensor]:
            of_scores = ops.cast(of_scores, dtype_of(key))
            return [grouped_matmul(of_scores, key), flipped @ regroup(of_scores, key_heads)]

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
