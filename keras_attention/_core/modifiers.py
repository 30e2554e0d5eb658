"""What changes logits or hides pairs. Every tensor broadcasts to (batch, heads, queries, keys)."""

from dataclasses import dataclass

from keras import ops

from keras_attention._core.masks import all_of
from keras_attention._core.portable import is_minus_infinity
from keras_attention._core.positions import LAST_POSITION
from keras_attention._core.problem import BY_PAIR, Modifier, Survey, tensor
from keras_attention._core.tensors import Tensor


@dataclass(frozen=True)
class Mask(Modifier):
    """The padding of queries or of keys, or `attention_mask`."""

    allowed: Tensor = tensor(BY_PAIR)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits, self.allowed

    def reach(self, tiles: Survey) -> Tensor:
        return tiles.any(self.allowed)


@dataclass(frozen=True)
class Band(Modifier):
    """A causal mask, a sliding window, or both: the first and the last key that a query reads."""

    first: Tensor | None = tensor(BY_PAIR)
    last: Tensor = tensor(BY_PAIR)
    key_positions: Tensor = tensor(BY_PAIR)

    @classmethod
    def of(cls, queries: Tensor, keys: Tensor, causal: bool, window: int | None) -> "Band":
        if window is None:
            return cls(None, queries, keys)
        span = min(window - 1, LAST_POSITION)
        # Both saturate: an overflow would hide everything.
        last = queries if causal else ops.minimum(queries, LAST_POSITION - span) + span
        return cls(ops.maximum(queries, span) - span, last, keys)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        late_enough = None if self.first is None else self.key_positions >= self.first
        return logits, all_of(late_enough, self.key_positions <= self.last)

    def reach(self, tiles: Survey) -> Tensor:
        return tiles.overlap(self.first, self.last, self.key_positions)


@dataclass(frozen=True)
class SoftCap(Modifier):
    cap: float

    def __call__(self, logits: Tensor) -> tuple[Tensor, None]:
        return self.cap * ops.tanh(logits / self.cap), None


@dataclass(frozen=True)
class Bias(Modifier):
    """`attention_bias`, where -inf hides a key."""

    bias: Tensor = tensor(BY_PAIR)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits + self.bias, ops.logical_not(is_minus_infinity(self.bias))

    def reach(self, tiles: Survey) -> Tensor:
        return tiles.any(ops.logical_not(is_minus_infinity(self.bias)))
