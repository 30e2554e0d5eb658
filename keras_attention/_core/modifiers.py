"""What changes logits or hides pairs. Every tensor broadcasts to (batch, heads, queries, keys)."""

from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_attention._backend.devices import comparable
from keras_attention._backend.portable import is_minus_infinity
from keras_attention._backend.tensors import Tensor, dtype_of
from keras_attention._core.masks import all_of
from keras_attention._core.positions import LAST_POSITION
from keras_attention._core.problem import (
    BY_PAIR,
    TRIANGLE,
    WHOLE,
    Diagonals,
    Modifier,
    TileSummary,
    tensor,
)
from keras_attention._core.substitution import substituted


@dataclass(frozen=True)
class Mask(Modifier):
    """The padding of queries or of keys, or `attention_mask`."""

    only_hides = True
    allowed: Tensor = tensor(BY_PAIR)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits, self.allowed

    def reach(self, tiles: TileSummary) -> Tensor:
        return tiles.any(self.allowed)


@dataclass(frozen=True)
class Band(Modifier):
    """A causal mask, a sliding window, or both: the first and the last key that a query reads."""

    only_hides = True
    first: Tensor | None = tensor(BY_PAIR)
    last: Tensor = tensor(BY_PAIR)
    key_positions: Tensor = tensor(BY_PAIR)
    diagonals: Diagonals = None

    @classmethod
    def of(
        cls,
        queries: Tensor,
        keys: Tensor,
        causal: bool,
        window: int | None,
        from_zero: bool = False,
    ) -> "Band":
        """`from_zero` says that both queries and keys are at 0, 1, 2…."""
        if window is None:
            return cls(None, queries, keys, TRIANGLE if from_zero else None)
        span = min(window - 1, LAST_POSITION)
        # Both saturate: an overflow would hide everything.
        last = queries if causal else ops.minimum(queries, LAST_POSITION - span) + span
        diagonals = (span, 0 if causal else span) if from_zero else None
        return cls(ops.maximum(queries, span) - span, last, keys, diagonals)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        keys = comparable(self.key_positions)
        late_enough = None if self.first is None else keys >= comparable(self.first)
        return logits, all_of(late_enough, keys <= comparable(self.last))

    def reach(self, tiles: TileSummary) -> Tensor:
        return tiles.overlap(self.first, self.last, self.key_positions)


@dataclass(frozen=True)
class Segments(Modifier):
    """`segment_ids`: a query reads only keys of its own id."""

    only_hides = True
    # Ids that are not in order can have ranges that overlap, and none in common.
    hides_beyond_reach = True
    queries: Tensor = tensor(BY_PAIR)
    keys: Tensor = tensor(BY_PAIR)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits, ops.equal(comparable(self.queries), comparable(self.keys))

    def reach(self, tiles: TileSummary) -> Tensor:
        return tiles.overlap(self.queries, self.queries, self.keys)


@dataclass(frozen=True)
class SoftCap(Modifier):
    cap: float

    def __call__(self, logits: Tensor) -> tuple[Tensor, None]:
        return self.cap * ops.tanh(logits / self.cap), None


@dataclass(frozen=True)
class Bias(Modifier):
    """`attention_bias`, where -inf hides a key."""

    may_add_infinity = True
    bias: Tensor = tensor(BY_PAIR)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits + self.bias, ops.logical_not(is_minus_infinity(self.bias))

    def reach(self, tiles: TileSummary) -> Tensor:
        return tiles.any(ops.logical_not(is_minus_infinity(self.bias)))


@dataclass(frozen=True)
class Positional(Modifier):
    """A `PositionBias`, which is given only the positions at hand."""

    calls_a_layer = True
    queries: Tensor = tensor(BY_PAIR)
    keys: Tensor = tensor(BY_PAIR)
    weights: tuple[Tensor, ...] = tensor(WHOLE)
    layer: Any = None

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        with substituted(self.layer, self.weights):
            bias = ops.cast(self.layer.bias(self.queries, self.keys), dtype_of(logits))
        while len(bias.shape) < 4:
            bias = ops.expand_dims(bias, 0)
        return Bias(bias)(logits) if self.may_add_infinity else (logits + bias, None)


class Pattern(Positional):
    """A `PositionBias` that may hide keys."""

    may_add_infinity = hides_beyond_reach = True
