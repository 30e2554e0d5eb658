"""The forward pass: an online softmax over tiles (Milakov and Gimelshein, 2018)."""

import math

from keras import ops

from keras_attention._backend.modes import tf
from keras_attention._backend.portable import Rows
from keras_attention._backend.tensors import Nest, Tensor, constant, dtype_of, wide_dtype, widen
from keras_attention._core.attention import Attended
from keras_attention._core.heads import grouped_matmul
from keras_attention._core.kernels.results import joined
from keras_attention._core.kernels.tiled.grid import Index
from keras_attention._core.kernels.tiled.tiles import TiledProblem, masked_logits
from keras_attention._core.problem import BY_QUERY, Problem, modify


def forward(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """The `joined` result and, for each query, its largest logit and 1 / Σ exp(logit - largest).

    That last is 0 for an empty row.
    """
    tiled, dtype = TiledProblem(problem), tf.as_dtype(wide_dtype(dtype_of(problem.query)))
    leading = ops.shape(problem.query)[:3]
    shapes = [(*leading, width) for width in (problem.value.shape[-1], 1, 1)]
    count, *tile, _ = ops.shape(tiled.query.stack)
    stores = [Rows(count, (*tile, shape[-1]), dtype) for shape in shapes]

    def add_row(row: Index, handles: Nest) -> Nest:
        query = tiled.query.at(row)

        def add_tile(index: Index, running: Nest) -> Nest:
            mix, peak, total = running
            tile = tiled.at(index)
            scores = tile.score.of_tile(query, tile.key)
            logits = masked_logits(*modify(scores, tile.modifiers), index)
            new_peak = tf.maximum(peak, tf.reduce_max(logits, axis=-1, keepdims=True))
            shares, shrink = tf.exp(logits - new_peak), tf.exp(peak - new_peak)
            total = total * shrink + tf.reduce_sum(shares, axis=-1, keepdims=True)
            kept = shares if tile.dropout is None else tile.dropout(shares)
            new = grouped_matmul(tf.cast(kept, tile.value.dtype), tile.value)
            return mix * shrink + widen(new), new_peak, total

        mix, peak, total = (tf.zeros(store.shape, dtype) for store in stores)
        # The peak starts finite, as -inf minus -inf is NaN.
        mix, peak, total = tiled.along_row(row, add_tile, (mix, peak + dtype.min, total))
        share = 1 / tf.where(tf.equal(total, 0), constant(math.inf, total), total)
        parts = zip(handles, (mix * share, peak, share), strict=True)
        return [Rows.write(handle, tiled.query.position(row), x) for handle, x in parts]

    handles = tiled.for_each_row(add_row, [store.reserve() for store in stores])
    mix, peak, share = (
        tiled.grid.join(store.stack(handle), shape, BY_QUERY)
        for store, handle, shape in zip(stores, handles, shapes, strict=True)
    )
    if problem.needs_log_sum_exp:
        total = tf.where(share > 0, peak - tf.math.log(share), constant(-math.inf, peak))
        mix = joined(Attended(mix, None, total))
    return mix, peak, share
