"""Cuts (batch, heads, queries, keys) into tiles of one size, as XLA's loops demand."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

from keras_attention._backend.modes import tf
from keras_attention._backend.portable import known, with_shape
from keras_attention._backend.tensors import Tensor, smaller, wide_dtype
from keras_attention._core.masks import all_of
from keras_attention._core.problem import BY_PAIR, KEYS, TileAxes

Index = tuple[Tensor, Tensor, Tensor]


def at_least_one(a: Tensor) -> Tensor:
    return max(a, 1) if isinstance(a, int) else tf.maximum(a, 1)


def divide_up(a: Tensor, b: Tensor) -> Tensor:
    return (a + b - 1) // b


def even_size(length: Tensor, most: Tensor) -> Tensor:
    """The tile size, up to `most`, that leaves the least padding."""
    length = at_least_one(length)
    return divide_up(length, divide_up(length, at_least_one(most)))


class Tiles(NamedTuple):
    """A tensor as a stack of its tiles, so that reading one is a slice of the first axis."""

    stack: Tensor
    counts: dict[Any, Tensor]  # how many tiles there are along each grid axis that was cut

    def position(self, index: Index) -> Tensor:
        position = 0
        for axis, count in self.counts.items():
            # A count of 1 can be an axis that broadcasts, which is known only at run time.
            position = position * count + index[axis] % count
        return position

    def at(self, index: Index) -> Tensor:
        return self.stack[self.position(index)]

    def add_to(self, totals: Any, index: Index, tile: Tensor) -> Any:
        """Adds one tile to `totals`, which are laid out as this stack is."""
        position = self.position(index)
        return totals.write(position, totals.read(position) + tile)


def zero_totals(stack: Tensor) -> Any:
    """Not a tensor to scatter into, which a graph would copy whole for every tile."""
    zeros = tf.zeros_like(stack, wide_dtype(stack.dtype.name))
    return tf.TensorArray(zeros.dtype, ops.shape(stack)[0], clear_after_read=False).unstack(zeros)


class Grid(NamedTuple):
    """It is also the `TileSummary` that modifiers ask about their reach."""

    lengths: Index
    sizes: Index

    @property
    def counts(self) -> list[Tensor]:
        pairs = zip(self.lengths, self.sizes, strict=True)
        return [at_least_one(divide_up(*pair)) for pair in pairs]

    def edge(self, axis: int) -> Tensor | None:
        """True for every query, or for every key. None if the last tile is known to be full."""
        length = self.lengths[axis]
        spare = length % self.sizes[axis]
        if isinstance(spare, int) and spare == 0:
            return None
        return tf.ones((1, 1, 1, length) if axis == KEYS else (1, 1, length, 1), tf.bool)

    def any(self, mask: Tensor) -> Tensor:
        return self._each_tile(tf.reduce_any, mask, fill=False)

    def overlap(self, low: Tensor | None, high: Tensor, keys: Tensor) -> Tensor:
        def least(x: Tensor) -> Tensor:
            return self._each_tile(tf.reduce_min, x, fill=x.dtype.max)

        def most(x: Tensor) -> Tensor:
            return self._each_tile(tf.reduce_max, x, fill=x.dtype.min)

        return all_of(least(keys) <= most(high), None if low is None else most(keys) >= least(low))

    def _each_tile(self, reduce: Callable[..., Tensor], x: Tensor, fill: int) -> Tensor:
        stack, counts = self.cut(x, BY_PAIR, fill)
        return tf.reshape(reduce(stack, (1, 2, 3, 4)), [counts.get(axis, 1) for axis in range(3)])

    def cut(self, x: Tensor, axes: TileAxes, fill: int = 0) -> Tiles:
        """Pads x to whole tiles. An axis of size 1 broadcasts, and is not cut."""
        if not axes:
            return Tiles(x[None], {})
        shape = ops.shape(x)
        # Padding would hide a size that is wrong at run time. This reshape fails on one.
        x = tf.reshape(x, [self._expected(*pair) for pair in zip(shape, axes, strict=True)])
        counts, tile = self._plan(shape, axes)
        padding = [(0, counts[a] * tile[a] - n if a in counts else 0) for a, n in enumerate(shape)]
        if not all(isinstance(after, int) and after == 0 for _, after in padding):
            x = tf.pad(x, padding, constant_values=fill or 0)
        split, order = self._split(counts, tile)
        x = tf.transpose(tf.reshape(x, split), order)
        stack = tf.reshape(x, (math.prod(counts.values()), *tile))
        return Tiles(stack, {axis: counts[a] for a, axis in enumerate(axes) if a in counts})

    def join(self, stack: Tensor, shape: tuple[Tensor, ...], axes: TileAxes) -> Tensor:
        """The inverse of `cut`, for a tensor of `shape`."""
        if not axes:
            return stack[0]
        counts, tile = self._plan(shape, axes)
        split, order = self._split(counts, tile)
        x = tf.reshape(stack, [split[axis] for axis in order])
        x = tf.transpose(x, sorted(range(len(order)), key=order.__getitem__))
        x = tf.reshape(x, [counts.get(a, 1) * size for a, size in enumerate(tile)])
        x = x[tuple(slice(n) for n in shape)]
        return with_shape(x, known(shape))

    def _expected(self, size: Tensor, axis: int | None) -> Tensor:
        if axis is None or (isinstance(size, int) and size == 1):
            return size
        length = self.lengths[axis]
        return length if isinstance(size, int) else tf.where(tf.equal(size, 1), 1, length)

    def _plan(
        self, shape: tuple[Tensor, ...], axes: TileAxes
    ) -> tuple[dict[int, Tensor], list[Tensor]]:
        """The number of tiles along each of the tensor's axes that is cut, and a tile's shape."""
        counts, tile = {}, list(shape)
        for a, (n, axis) in enumerate(zip(shape, axes, strict=True)):
            if axis is not None and not (isinstance(n, int) and n == 1):
                tile[a] = at_least_one(smaller(n, self.sizes[axis]))
                counts[a] = at_least_one(divide_up(n, tile[a]))
        return counts, tile

    @staticmethod
    def _split(counts: dict[int, Tensor], tile: list[Tensor]) -> tuple[list[Tensor], list[int]]:
        """The shape with each cut axis as (count, size), and the order that puts counts first."""
        split: list[Tensor] = []
        outer, inner = [], []
        for a, size in enumerate(tile):
            if a in counts:
                outer.append(len(split))
                split.append(counts[a])
            inner.append(len(split))
            split.append(size)
        return split, outer + inner
