"""A problem cut into tiles, and the loops over those in which something can be read."""

import dataclasses
from collections.abc import Callable

from keras import ops

from keras_attention._backend.modes import allow_xla_later, tf
from keras_attention._backend.portable import minus_infinity, with_shape
from keras_attention._backend.tensors import Nest, Tensor, widen
from keras_attention._core.kernels.costs import tile_of
from keras_attention._core.kernels.tiled.grid import Grid, Index, even_size
from keras_attention._core.masks import all_of
from keras_attention._core.modifiers import Mask
from keras_attention._core.problem import KEYS, QUERIES, Problem, modify

TileStep = Callable[[Index, Nest], Nest]


def choose_grid(problem: Problem) -> Grid:
    batch, heads, queries, width = ops.shape(problem.query)
    keys = ops.shape(problem.key)[2]
    rows, columns, numbers = tile_of(problem)
    area, rows = rows * columns, even_size(queries, rows)
    columns = even_size(keys, area // rows)  # few queries get wider tiles
    per_example = heads * rows * columns * problem.score.numbers_per_pair(width)
    return Grid((batch, queries, keys), (even_size(batch, numbers // per_example), rows, columns))


class TiledProblem:
    def __init__(self, problem: Problem) -> None:
        self.grid = grid = choose_grid(problem)
        self.within_reach = all_of(*(x.reach(grid) for x in problem.modifiers))
        self.look_first = any(x.hides_beyond_reach for x in problem.modifiers)
        # Padded with False like any mask, these hide the last tiles' padding.
        edges = [grid.edge(axis) for axis in ((KEYS, QUERIES) if self.look_first else (KEYS,))]
        masks = (Mask(edge) for edge in edges if edge is not None)
        self.whole = dataclasses.replace(problem, modifiers=(*masks, *problem.modifiers))
        self.stacks = [grid.cut(x, axes) for x, axes in self.whole.tensors()]
        self.query = self.stacks[0]

    def at(self, index: Index) -> Problem:
        return self.whole.with_tensors(tiles.at(index) for tiles in self.stacks)

    def for_each_row(self, body: TileStep, start: Nest) -> Nest:
        """Folds `body` over the first tile of each row: each (batch tile, query tile)."""
        batches, rows, _ = self.grid.counts
        return fold(batches * rows, lambda i, x: body((i // rows, i % rows, 0), x), start)

    def along_row(self, row: Index, body: TileStep, start: Nest) -> Nest:
        """Folds `body` over the tiles of a row that are not hidden whole."""
        end = self.grid.counts[KEYS]

        def over(columns: Tensor | None, body: TileStep, start: Nest) -> Nest:
            return fold(end, lambda j, x: body((*row[:KEYS], j), x), start, only=columns)

        def strike_if_empty(index: Index, columns: Tensor) -> Tensor:
            tile = self.at(index)
            _, allowed = modify(widen(tf.zeros((), tile.query.dtype)), tile.modifiers)
            stays = tf.reduce_any(allowed) | tf.not_equal(columns, index[KEYS])
            return tf.where(stays, columns, end)

        # The numbers of the row's tiles, with `end` in the place of those to skip.
        columns = None
        if self.within_reach is not None:
            table = tf.cast(self.within_reach, tf.int32)
            batches, rows, _ = ops.shape(table)
            columns = tf.where(table[row[0] % batches, row[1] % rows] > 0, tf.range(end), end)
        if self.look_first:
            columns = over(columns, strike_if_empty, tf.range(end) if columns is None else columns)
        return over(columns, body, start)


def fold(
    end: Tensor, body: Callable[[Tensor, Nest], Nest], start: Nest, only: Tensor | None = None
) -> Nest:
    """Folds `body` over the numbers below `end`, or those of them that are in `only`."""

    def first_from(i: Tensor) -> Tensor:
        return i if only is None else tf.reduce_min(tf.where(only >= i, only, end))

    def shaped_like(new: Tensor, old: Tensor) -> Tensor:
        return with_shape(new, old.shape) if tf.is_tensor(new) else new

    def step(i: Tensor, old: Nest) -> tuple[Tensor, Nest]:
        return first_from(i + 1), tf.nest.map_structure(shaped_like, body(i, old), old)

    # Two tiles in flight keep a second core busy in graph mode. More would only cost memory.
    first = (first_from(0), start)
    last, result = tf.while_loop(lambda i, _: i < end, step, first, parallel_iterations=2)
    allow_xla_later(last)
    return result


def masked_logits(logits: Tensor, allowed: Tensor | None, index: Index) -> Tensor:
    if allowed is None:
        return logits
    return tf.where(allowed, logits, minus_infinity(logits, index[KEYS]))
