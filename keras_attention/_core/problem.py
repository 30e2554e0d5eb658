"""What a kernel is given: tensors, a score and modifiers, which say how they are cut into tiles.

A tile of a problem is a smaller problem, so each rule is written once, for the whole matrix.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Protocol, Self

from keras import ops

from keras_attention._backend.tensors import Tensor, is_floating
from keras_attention._core.masks import all_of

BATCH, QUERIES, KEYS, HEADS = range(4)

# For each axis of a rank-4 tensor, which of the first three it runs along, if any.
TileAxes = tuple[int | None, ...]
BY_QUERY: TileAxes = (BATCH, None, QUERIES, None)
BY_KEY: TileAxes = (BATCH, None, KEYS, None)
BY_PAIR: TileAxes = (BATCH, None, QUERIES, KEYS)  # any axis may be 1
WHOLE: TileAxes = ()  # of any rank, and the same in every tile

# A band: how many keys before a query's own index it allows, or None for all, and how many after.
Diagonals = tuple[int | None, int] | None
TRIANGLE: Diagonals = (None, 0)


def tensor(axes: TileAxes) -> Any:
    """Declares a field that holds a tensor, a tuple of them, or None."""
    return dataclasses.field(metadata={"axes": axes})


@dataclasses.dataclass(frozen=True)
class Part:
    """Tensors, settings and further parts. Every floating-point tensor gets its gradient."""

    calls_a_layer: ClassVar[bool] = False  # whose code may do something else next time

    def map(self, function: Callable[[Tensor, TileAxes], Any]) -> Self:
        def visit(x: Any, axes: TileAxes | None) -> Any:
            if isinstance(x, tuple):
                return tuple(visit(member, axes) for member in x)
            if isinstance(x, Part):
                return x.map(function)
            return x if x is None or axes is None else function(x, axes)

        fields = dataclasses.fields(self)
        return type(self)(*(visit(getattr(self, x.name), x.metadata.get("axes")) for x in fields))

    def tensors(self) -> list[tuple[Tensor, TileAxes]]:
        found: list[tuple[Tensor, TileAxes]] = []
        self.map(lambda x, axes: found.append((x, axes)))
        return found

    def sources(self) -> list[Tensor]:
        """The tensors that have a gradient."""
        return [x for x, _ in self.tensors() if is_floating(x)]

    def with_sources(self, sources: Iterable[Tensor]) -> Self:
        remaining = iter(sources)
        return self.map(lambda x, _: next(remaining) if is_floating(x) else x)

    def with_tensors(self, tensors: Iterable[Tensor]) -> Self:
        remaining = iter(tensors)
        return self.map(lambda *_: next(remaining))


@dataclasses.dataclass(frozen=True)
class Score(Part):
    # A tile's usual rows and columns, and how many numbers to fill it up to with more examples.
    TILE: ClassVar[tuple[int, int, int]]
    is_dot_product: ClassVar[bool] = False  # the one score that fused kernels and bfloat16 suit

    def __call__(self, query: Tensor, key: Tensor) -> Tensor:
        """(batch, heads, queries, keys)."""
        raise NotImplementedError

    def scaled(self, query: Tensor, factor: Tensor) -> tuple["Score", Tensor]:
        """A score and a query that give `factor` times these scores, as cheaply as can be."""
        raise NotImplementedError

    def numbers_per_pair(self, width: int) -> int:
        return 1

    def of_tile(self, query: Tensor, key: Tensor) -> Tensor:
        """The same scores, by a way that need not have a gradient."""
        return self(query, key)

    def by_hand(self, query: Tensor, key_heads: int) -> "ByHand | None":
        """A quicker way to a tile's gradients than automatic differentiation, if there is one."""
        return None


# It takes keys, and gives their scores and a function of the scores' gradient. That function gives
# the gradients of the queries, of the transposed keys, and of the score's own tensors.
ByHand = Callable[[Tensor], tuple[Tensor, Callable[[Tensor], list[Tensor]]]]


class TileSummary(Protocol):
    """Answers for all tiles at once, as booleans that broadcast to (batches, rows, columns)."""

    def any(self, mask: Tensor) -> Tensor:
        """Whether a tile holds a True."""

    def overlap(self, low: Tensor | None, high: Tensor, keys: Tensor) -> Tensor:
        """False where a tile's integer `keys` are all below, or above, its queries' ranges."""


@dataclasses.dataclass(frozen=True)
class Modifier(Part):
    """Changes logits, hides pairs, or both."""

    only_hides: ClassVar[bool] = False
    may_add_infinity: ClassVar[bool] = False
    # Whether a tile within its `reach` may prove empty, so that it pays to look first.
    hides_beyond_reach: ClassVar[bool] = False

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """The new logits, and True where a query may read a key, or None if it may everywhere."""
        raise NotImplementedError

    def reach(self, tiles: TileSummary) -> Tensor | None:
        """False for the tiles that it hides whole, or None if it cannot tell of any."""
        return None

    @property
    def diagonals(self) -> Diagonals:
        """The band that it allows, if it is known to hide just what lies outside one."""
        return None


def modify(logits: Tensor, modifiers: Iterable[Modifier]) -> tuple[Tensor, Tensor | None]:
    allowed = None
    for modifier in modifiers:
        logits, own = modifier(logits)
        allowed = all_of(allowed, own)
    return logits, allowed


@dataclasses.dataclass(frozen=True)
class Problem(Part):
    query: Tensor = tensor(BY_QUERY)  # (batch, heads, queries, width)
    key: Tensor = tensor(BY_KEY)  # (batch, key heads, keys, width)
    value: Tensor = tensor(BY_KEY)  # (batch, key heads, keys, value width)
    score: Score = dataclasses.field(default_factory=Score)
    modifiers: tuple[Modifier, ...] = ()
    dropout: Any = None  # a part that is called on weights
    needs_weights: bool = False
    needs_log_sum_exp: bool = False

    def along(self, axis: int) -> list[tuple[Tensor, int | None]]:
        """Each tensor, and which of its axes runs along `axis`. None if it broadcasts there."""

        def own(x: Tensor, axes: TileAxes) -> int | None:
            i = axes.index(axis) if axis in axes else 1 if axes and axis == HEADS else None
            return None if i is None or x.shape[i] == 1 else i

        return [(x, own(x, axes)) for x, axes in self.tensors()]

    def sliced(self, axis: int, start: Tensor, size: int) -> Self:
        """The problem of `size` examples, queries or keys. Its shapes must be known."""

        def cut(x: Tensor, own: int) -> Tensor:
            if isinstance(start, int):
                return x[(*[slice(None)] * own, slice(start, start + size))]
            corner = [start if i == own else 0 for i in range(len(x.shape))]
            return ops.slice(x, corner, [size if i == own else n for i, n in enumerate(x.shape)])

        return self.with_tensors(x if own is None else cut(x, own) for x, own in self.along(axis))

    @property
    def is_masked_dot_product(self) -> bool:
        """Whether only the mix is needed, of dot products that nothing but masks change."""
        return (
            self.score.is_dot_product
            and all(modifier.only_hides for modifier in self.modifiers)
            and not (self.dropout or self.needs_weights or self.needs_log_sum_exp)
        )
