"""Dropout whose draws are a hash of a row's key and a column's key.

Any tile of the draws can be made again from the keys alone, so the tiled backward pass sees the
forward's draws without storing them. The hash also fuses with its neighbours under XLA, whose own
generator is slow on a CPU.
"""

import math
import operator
from dataclasses import dataclass

from keras import ops

from keras_attention._backend.devices import is_at_least, wrapping
from keras_attention._backend.tensors import Tensor, dtype_of
from keras_attention._core.problem import BY_PAIR, Part, tensor


def scramble(x: Tensor) -> Tensor:
    """Two xorshift-multiply rounds on int32. The high bits come out well mixed."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x2C1B3C6D)):
        x = wrapping(operator.mul, ops.bitwise_xor(x, ops.right_shift(x, shift)), factor)
    return x


def fold_in(seed: Tensor, data: Tensor) -> Tensor:
    """A new seed for each integer in `data`."""
    return scramble(wrapping(operator.add, scramble(seed), ops.cast(data, "int32")))


@dataclass(frozen=True)
class Draws(Part):
    """A random number for each element of a tensor."""

    rows: Tensor = tensor(BY_PAIR)  # (..., 1)
    columns: Tensor = tensor(BY_PAIR)  # (1, ..., n)

    @classmethod
    def of(cls, seed: Tensor, shape: tuple[Tensor, ...]) -> "Draws":
        """`seed` is an int32 scalar."""
        *leading, last = shape
        rows = fold_in(fold_in(seed, 1), ops.arange(math.prod(leading), dtype="int32"))
        columns = fold_in(fold_in(seed, 2), ops.arange(last, dtype="int32"))
        return cls(
            ops.reshape(rows, (*leading, 1)), ops.reshape(columns, (*(1 for _ in leading), last))
        )

    def bits(self) -> Tensor:
        return scramble(wrapping(operator.add, self.rows, self.columns))

    def uniform(self) -> Tensor:
        """In float32, between 0 and 1 and never either."""
        return (ops.cast(ops.right_shift(scramble(self.bits()), 9), "float32") + 0.5) / 2**23 + 0.5


@dataclass(frozen=True)
class Dropout(Part):
    rate: float
    draws: Draws

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.factors(dtype_of(x))

    def factors(self, dtype: str) -> Tensor:
        """0 where dropped, and 1 / (1 - rate) elsewhere."""
        kept = is_at_least(self.draws.bits(), int(self.rate * 2**32) - 2**31)
        return ops.cast(kept, dtype) * (1 / (1 - self.rate))
