"""A problem cut into tiles: which ones matter, and each one's own small problem."""

import math
from collections.abc import Callable

import tensorflow as tf
from keras import ops

from keras_attention._core.masks import Masks, readable
from keras_attention._core.problem import Problem
from keras_attention._core.tensorflow_ops import with_shape
from keras_attention._core.tensors import Nest, Tensor, constant
from keras_attention._core.tiled.grid import (
    BY_KEY,
    BY_PAIR,
    BY_QUERY,
    KEYS,
    QUERIES,
    Grid,
    Index,
    even_size,
)

# A tile's usual rows and columns, and how many numbers to fill it up to with more examples.
DOT_TILE = (256, 256, 2**20)
ADDITIVE_TILE = (64, 64, 2**19)


def choose_grid(problem: Problem) -> Grid:
    batch, heads, queries, width = ops.shape(problem.query)
    keys = ops.shape(problem.key)[2]
    rows, columns, numbers = DOT_TILE if problem.vector is None else ADDITIVE_TILE
    area, rows = rows * columns, even_size(queries, rows)
    columns = even_size(keys, area // rows)  # few queries get wider tiles
    per_example = heads * rows * columns * (1 if problem.vector is None else width)
    return Grid((batch, queries, keys), (even_size(batch, numbers // per_example), rows, columns))


class TiledProblem:
    def __init__(self, problem: Problem) -> None:
        self.whole, self.grid = problem, choose_grid(problem)
        cut, masks = self.grid.cut, problem.masks
        keys = self.grid.lengths[KEYS]
        if masks.key is None and not (isinstance(keys, int) and keys % self.grid.sizes[KEYS] == 0):
            # Padded with False like any mask, this hides the last tile's padding.
            masks = masks._replace(key=tf.ones((1, 1, 1, keys), tf.bool))
        self.query = cut(problem.query, BY_QUERY)
        self.key, self.value = cut(problem.key, BY_KEY), cut(problem.value, BY_KEY)
        self.masks = Masks(*(None if x is None else cut(x, BY_PAIR) for x in masks))
        self.draws = [cut(x, BY_PAIR) for x in problem.dropout[1:]] if problem.dropout else []

    def at(self, index: Index) -> Problem:
        dropout = self.whole.dropout
        if dropout is not None:
            dropout = dropout._replace(
                rows=self.draws[0].at(index), columns=self.draws[1].at(index)
            )
        return self.whole._replace(
            query=self.query.at(index),
            key=self.key.at(index),
            value=self.value.at(index),
            masks=Masks(*(None if x is None else x.at(index) for x in self.masks)),
            dropout=dropout,
        )

    def for_each_row(self, body: Callable[[Index, Nest], Nest], start: Nest) -> Nest:
        """Folds `body` over the first tile of each row: each (batch tile, query tile)."""
        batches, rows, _ = self.grid.counts
        return fold(0, batches * rows, lambda i, x: body((i // rows, i % rows, 0), x), start)

    def along_row(self, row: Index, body: Callable[[Index, Nest], Nest], start: Nest) -> Nest:
        """Folds `body` over the tiles of a row that the causal mask and the window leave."""
        begin, end = 0, self.grid.counts[KEYS]
        positions = self.whole.masks.query_positions
        if positions is not None:
            (_, height, width), queries = self.grid.sizes, self.grid.lengths[QUERIES]
            steps = tf.minimum(row[QUERIES] * height + tf.stack([0, height - 1]), queries - 1)
            here = positions[:, :, :1] + steps
            first, _ = self.whole.band.limits(tf.reduce_min(here))
            _, last = self.whole.band.limits(tf.reduce_max(here))
            begin = begin if first is None else first // width
            end = end if last is None else tf.minimum(last // width, end - 1) + 1
        return fold(begin, end, lambda j, x: body((*row[:KEYS], j), x), start)


def fold(begin: Tensor, end: Tensor, body: Callable[[Tensor, Nest], Nest], start: Nest) -> Nest:
    def shaped_like(new: Tensor, old: Tensor) -> Tensor:
        return with_shape(new, old.shape) if tf.is_tensor(new) else new

    def keeping_shapes(i: Tensor, old: Nest) -> tuple[Tensor, Nest]:
        return i + 1, tf.nest.map_structure(shaped_like, body(i, old), old)

    # Two tiles in flight keep a second core busy in graph mode. More would only cost memory.
    return tf.while_loop(
        lambda i, _: i < end, keeping_shapes, (begin, start), parallel_iterations=2
    )[1]


def hide_unreadable(logits: Tensor, tile: Problem, index: Index) -> Tensor:
    allowed = readable(tile.masks, tile.band)
    # LiteRT's converter makes a constant -inf finite. A product at run time overflows back.
    hidden = constant(-math.inf, logits) * tf.cast(2 + index[KEYS], logits.dtype)
    return logits if allowed is None else tf.where(allowed, logits, hidden)
