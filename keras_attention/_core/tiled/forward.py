"""The forward pass: an online softmax over tiles (Milakov and Gimelshein, 2018)."""

import tensorflow as tf
from keras import ops

from keras_attention._core.heads import grouped_matmul
from keras_attention._core.problem import Problem
from keras_attention._core.scores import pair_scores
from keras_attention._core.tensors import Nest, Tensor, dtype_of
from keras_attention._core.tiled.grid import BY_QUERY, Index, zero_totals
from keras_attention._core.tiled.tiles import TiledProblem, hide_unreadable
from keras_attention._core.weights import to_logits


def forward(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """The mix and, for each query, its largest logit and 1 / Σ exp(logit - largest), or 0."""
    tiled, dtype = TiledProblem(problem), problem.query.dtype
    leading = ops.shape(problem.query)[:3]
    shapes = [(*leading, width) for width in (problem.value.shape[-1], 1, 1)]
    results = [tiled.grid.cut(tf.zeros(shape, dtype), BY_QUERY) for shape in shapes]

    def add_row(row: Index, totals: Nest) -> Nest:
        query = tiled.query.at(row)

        def add_tile(index: Index, running: Nest) -> Nest:
            mix, peak, total = running
            tile = tiled.at(index)
            scores = pair_scores(query, tile.key, tile.vector)
            logits = hide_unreadable(to_logits(scores, tile.soft_cap, tile.masks.bias), tile)
            new_peak = tf.maximum(peak, tf.reduce_max(logits, axis=-1, keepdims=True))
            shares, shrink = tf.exp(logits - new_peak), tf.exp(peak - new_peak)
            total = total * shrink + tf.reduce_sum(shares, axis=-1, keepdims=True)
            if tile.dropout is not None:
                shares *= tile.dropout.factors(dtype_of(shares))
            return mix * shrink + grouped_matmul(shares, tile.value), new_peak, total

        mix, peak, total = (tf.zeros(ops.shape(x.stack)[1:], dtype) for x in results)
        # The peak starts finite, as -inf minus -inf is NaN.
        mix, peak, total = tiled.along_row(row, add_tile, (mix, peak + dtype.min, total))
        share = tf.where(tf.equal(total, 0), tf.zeros_like(total), 1 / total)
        parts = zip(results, totals, (mix * share, peak, share), strict=True)
        return [result.add_to(so_far, row, x) for result, so_far, x in parts]

    totals = tiled.for_each_row(add_row, [zero_totals(x.stack) for x in results])
    mix, peak, share = (
        tiled.grid.join(x.stack(), shape, BY_QUERY) for x, shape in zip(totals, shapes, strict=True)
    )
    return mix, peak, share
