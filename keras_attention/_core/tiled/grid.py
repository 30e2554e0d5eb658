"""Cuts (batch, heads, queries, keys) into tiles of one size, as XLA's loops demand."""

import math
from typing import NamedTuple

import tensorflow as tf
from keras import ops

from keras_attention._core.tensorflow_ops import known, with_shape
from keras_attention._core.tensors import Tensor

BATCH, QUERIES, KEYS = range(3)

# For each axis of a rank-4 tensor, the axis of the grid that it runs along, if any.
Layout = tuple[int | None, ...]
BY_QUERY: Layout = (BATCH, None, QUERIES, None)
BY_KEY: Layout = (BATCH, None, KEYS, None)
BY_PAIR: Layout = (BATCH, None, QUERIES, KEYS)

Index = tuple[Tensor, Tensor, Tensor]


def smaller(a: Tensor, b: Tensor) -> Tensor:
    """Sizes stay Python integers for as long as they are known, and so do the tiles' shapes."""
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tf.minimum(a, b)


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
    counts: dict[int, Tensor]  # how many tiles there are along each grid axis that was cut

    def position(self, index: Index) -> Tensor:
        position = 0
        for axis, count in self.counts.items():
            # A count of 1 can be an axis that broadcasts, which is known only at run time.
            position = position * count + index[axis] % count
        return position

    def at(self, index: Index) -> Tensor:
        return self.stack[self.position(index)]

    def add_to(self, totals: tf.TensorArray, index: Index, tile: Tensor) -> tf.TensorArray:
        """Adds one tile to `totals`, which are laid out as this stack is."""
        position = self.position(index)
        return totals.write(position, totals.read(position) + tile)


def zero_totals(stack: Tensor) -> tf.TensorArray:
    """Not a tensor to scatter into, which a graph would copy whole for every tile."""
    totals = tf.TensorArray(stack.dtype, ops.shape(stack)[0], clear_after_read=False)
    return totals.unstack(tf.zeros_like(stack))


class Grid(NamedTuple):
    lengths: Index
    sizes: Index

    @property
    def counts(self) -> list[Tensor]:
        pairs = zip(self.lengths, self.sizes, strict=True)
        return [at_least_one(divide_up(*pair)) for pair in pairs]

    def cut(self, x: Tensor, layout: Layout) -> Tiles:
        """Pads x with zeros to whole tiles. An axis of size 1 broadcasts, and is not cut."""
        shape = ops.shape(x)
        # Padding would hide a size that is wrong at run time. This reshape fails on one.
        x = tf.reshape(x, [self._expected(*pair) for pair in zip(shape, layout, strict=True)])
        counts, tile = self._plan(shape, layout)
        padding = [(0, counts[a] * tile[a] - n if a in counts else 0) for a, n in enumerate(shape)]
        if not all(isinstance(after, int) and after == 0 for _, after in padding):
            x = tf.pad(x, padding)
        split, order = self._split(counts, tile)
        x = tf.transpose(tf.reshape(x, split), order)
        stack = tf.reshape(x, (math.prod(counts.values()), *tile))
        return Tiles(
            stack,
            {axis: counts[a] for a, axis in enumerate(layout) if a in counts and axis is not None},
        )

    def join(self, stack: Tensor, shape: tuple[Tensor, ...], layout: Layout) -> Tensor:
        """The inverse of `cut`, for a tensor of `shape`."""
        counts, tile = self._plan(shape, layout)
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
        self, shape: tuple[Tensor, ...], layout: Layout
    ) -> tuple[dict[int, Tensor], list[Tensor]]:
        """The number of tiles along each of the tensor's axes that is cut, and a tile's shape."""
        counts, tile = {}, list(shape)
        for a, (n, axis) in enumerate(zip(shape, layout, strict=True)):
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
