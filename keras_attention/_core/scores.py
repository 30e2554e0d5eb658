"""The scores, of (batch, heads, queries, width) against (batch, heads, keys, width)."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_attention._backend.modes import computed_once, is_for_xla, is_traced, on_tensorflow
from keras_attention._backend.portable import matmul_transposed, project
from keras_attention._backend.tensors import Tensor, dtype_of, widen
from keras_attention._core.heads import grouped_matmul, regroup, transposed
from keras_attention._core.problem import WHOLE, ByHand, Score, tensor

MOST_HIDDEN_ELEMENTS = 2**24
LARGEST_TERM = 43.0  # e to twice this is still a normal float32, and so is its inverse


@dataclass(frozen=True)
class DotProduct(Score):
    """q·k."""

    TILE = (256, 256, 2**18)
    is_dot_product = True

    def __call__(self, query: Tensor, key: Tensor) -> Tensor:
        return widen(regroup(matmul_transposed(regroup(query, key.shape[1]), key), query.shape[1]))

    def scaled(self, query: Tensor, factor: Tensor) -> tuple[Score, Tensor]:
        return self, query * ops.convert_to_tensor(factor, dtype_of(query))

    def by_hand(self, query: Tensor, key_heads: int) -> ByHand:
        flipped = transposed(regroup(query, key_heads))  # once for all keys

        def gradients(key: Tensor, of_scores: Tensor) -> list[Tensor]:
            of_scores = ops.cast(of_scores, dtype_of(key))
            return [grouped_matmul(of_scores, key), flipped @ regroup(of_scores, key_heads)]

        return lambda key: (self(query, key), functools.partial(gradients, key))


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
        return ops.sum(tanh_of_sums(query, key) * self.vector, axis=-1)

    def of_tile(self, query: Tensor, key: Tensor) -> Tensor:
        return self.with_tanh(query, key)[0]

    def by_hand(self, query: Tensor, key_heads: int) -> ByHand:
        def gradients(hidden: Tensor, of_scores: Tensor) -> list[Tensor]:
            of_sums = ops.expand_dims(of_scores, -1) * (1 - hidden * hidden)
            of_query, of_key = (ops.sum(of_sums, axis) * self.vector for axis in (3, 2))
            of_vector = ops.reshape(of_scores, (1, -1)) @ ops.reshape(hidden, (-1, query.shape[3]))
            return [of_query, transposed(of_key), of_vector[0]]

        def scores(key: Tensor) -> Any:
            found, hidden = self.with_tanh(query, key)
            return found, functools.partial(gradients, hidden)

        return scores

    def with_tanh(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """The scores and the tanh, by tanh(a + b) = 1 - 2 / (1 + e²ᵃ e²ᵇ) where that is in range.

        That form needs no exponential for each pair. It pays only if XLA fuses its steps.
        """

        def with_scores(hidden: Tensor) -> tuple[Tensor, Tensor]:
            # The product is inside the branch, or XLA would compute both branches.
            hidden = computed_once(hidden)
            return project(hidden, self.vector), hidden

        def plain() -> tuple[Tensor, Tensor]:
            return with_scores(tanh_of_sums(query, key))

        def factored() -> tuple[Tensor, Tensor]:
            products = ops.expand_dims(ops.exp(2 * query), 3) * ops.expand_dims(ops.exp(2 * key), 2)
            return with_scores(1 - 2 / (1 + products))

        if is_for_xla() and dtype_of(query) == "float32":
            largest = ops.maximum(ops.max(ops.abs(query)), ops.max(ops.abs(key)))
            return tuple(ops.cond(largest < LARGEST_TERM, factored, plain))
        return plain()

    def scaled(self, query: Tensor, factor: Tensor) -> tuple[Score, Tensor]:
        return Additive(self.vector * factor), query

    def numbers_per_pair(self, width: int) -> int:
        return width


def tanh_of_sums(query: Tensor, key: Tensor) -> Tensor:
    """(batch, heads, queries, keys, width)."""
    return ops.tanh(ops.expand_dims(query, 3) + ops.expand_dims(key, 2))
