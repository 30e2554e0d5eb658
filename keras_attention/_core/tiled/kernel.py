"""An online softmax over tiles, and a gradient that computes them again (Dao et al., 2022)."""


import tensorflow as tf
from keras import ops

from keras_attention._core.heads import grouped_matmul, regroup
from keras_attention._core.problem import Problem
from keras_attention._core.tensors import Nest, Tensor, dtype_of
from keras_attention._core.tiled.grid import BY_KEY, BY_PAIR, BY_QUERY, Index
from keras_attention._core.tiled.problem import TiledProblem, hide_unreadable, logits_of


def forward(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """The mix and, for each query, its largest logit and 1 / Σ exp(logit - largest), or 0."""
    tiled, dtype = TiledProblem(problem), problem.query.dtype
    leading = ops.shape(problem.query)[:3]
    shapes = [(*leading, width) for width in (problem.value.shape[-1], 1, 1)]
    empty = [tiled.grid.cut(tf.zeros(shape, dtype), BY_QUERY) for shape in shapes]

    def add_tile(index: Index, running: Nest) -> Nest:
        mix, peak, total = running
        tile = tiled.at(index)
        logits = hide_unreadable(logits_of(tile), tile)
        new_peak = tf.maximum(peak, tf.reduce_max(logits, axis=-1, keepdims=True))
        shares, shrink = tf.exp(logits - new_peak), tf.exp(peak - new_peak)
        total = total * shrink + tf.reduce_sum(shares, axis=-1, keepdims=True)
        if tile.dropout is not None:
            shares *= tile.dropout.factors(dtype_of(shares))
        return mix * shrink + grouped_matmul(shares, tile.value), new_peak, total

    def add_row(row: Index, stacks: Nest) -> Nest:
        mix, peak, total = (tf.zeros(ops.shape(x.stack)[1:], dtype) for x in empty)
        # The peak starts finite, as -inf minus -inf is NaN.
        mix, peak, total = tiled.along_row(row, add_tile, (mix, peak + dtype.min, total))
        share = tf.where(tf.equal(total, 0), tf.zeros_like(total), 1 / total)
        return [
            tiles._replace(stack=stack).plus(row, x).stack
            for tiles, stack, x in zip(empty, stacks, (mix * share, peak, share), strict=True)
        ]

    stacks = tiled.for_each_row(add_row, [x.stack for x in empty])
    mix, peak, share = (tiled.grid.join(*x, BY_QUERY) for x in zip(stacks, shapes, strict=True))
    return mix, peak, share


def backward(
    problem: Problem, mix: Tensor, peak: Tensor, share: Tensor, upstream: Tensor
) -> dict[str, Tensor]:
    tiled = TiledProblem(problem)
    # A weight is exp(logit - peak) · share. Putting `share` here saves a pass over every tile.
    upstream *= share
    mean = tf.reduce_sum(upstream * mix, axis=-1, keepdims=True)
    upstreams, peaks, means = (tiled.grid.cut(x, BY_QUERY) for x in (upstream, peak, mean))
    homes = {"query": tiled.query, "key": tiled.key, "value": tiled.value, "bias": tiled.masks.bias}
    layouts = {"query": BY_QUERY, "key": BY_KEY, "value": BY_KEY, "bias": BY_PAIR}
    sources = problem.sources()

    def add_tile(index: Index, totals: dict[str, Tensor]) -> dict[str, Tensor]:
        rows = (x.at(index) for x in (upstreams, peaks, means))
        return {
            name: homes[name]._replace(stack=totals[name]).plus(index, x).stack
            if name in homes
            else totals[name] + x
            for name, x in tile_gradients(tiled.at(index), *rows).items()
        }

    totals = {n: tf.zeros_like(homes[n].stack if n in homes else x) for n, x in sources.items()}
    totals = tiled.for_each_row(lambda row, x: tiled.along_row(row, add_tile, x), totals)
    return {
        name: tiled.grid.join(x, ops.shape(sources[name]), layouts[name]) if name in homes else x
        for name, x in totals.items()
    }


def tile_gradients(
    tile: Problem, upstream: Tensor, peak: Tensor, mean: Tensor
) -> dict[str, Tensor]:
    sources = tile.sources()
    value = sources.pop("value")
    with tf.GradientTape() as tape:
        tape.watch(sources)
        logits = logits_of(tile)
    shares = kept = tf.exp(hide_unreadable(logits, tile) - peak)
    of_shares = grouped_matmul(upstream, tf.transpose(value, (0, 1, 3, 2)))
    if tile.dropout is not None:
        factors = tile.dropout.factors(dtype_of(shares))
        kept, of_shares = shares * factors, of_shares * factors
    heads = value.shape[1]
    of_value = tf.matmul(regroup(kept, heads), regroup(upstream, heads), transpose_a=True)
    return {"value": of_value, **tape.gradient(logits, sources, shares * (of_shares - mean))}
