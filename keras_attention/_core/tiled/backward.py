"""The backward pass, which computes each tile again rather than store it (Dao et al., 2022)."""

from typing import NamedTuple

import tensorflow as tf
from keras import ops

from keras_attention._core.heads import regroup
from keras_attention._core.problem import Problem
from keras_attention._core.scores import dot_scores, pair_scores
from keras_attention._core.tensors import Tensor, dtype_of
from keras_attention._core.tiled.grid import BY_KEY, BY_PAIR, BY_QUERY, Index, zero_totals
from keras_attention._core.tiled.tiles import TiledProblem, hide_unreadable
from keras_attention._core.weights import to_logits

Gradients = dict[str, Tensor]  # by the names in `Problem.sources`
LAYOUTS = {"query": BY_QUERY, "key": BY_KEY, "value": BY_KEY, "bias": BY_PAIR}


class Row(NamedTuple):
    """What all the tiles of one row share."""

    query: Tensor
    upstream: Tensor
    peak: Tensor
    mean: Tensor
    # Transposed once for the row: XLA's fast products take no transposed left operand.
    turned_query: Tensor
    turned_upstream: Tensor


def turn(x: Tensor) -> Tensor:
    return tf.linalg.matrix_transpose(x)


def backward(
    problem: Problem, mix: Tensor, peak: Tensor, share: Tensor, upstream: Tensor
) -> Gradients:
    tiled, sources = TiledProblem(problem), problem.sources()
    # A weight is exp(logit - peak) · share. Putting `share` here saves a pass over every tile.
    upstream *= share
    mean = tf.reduce_sum(upstream * mix, axis=-1, keepdims=True)
    by_row = [tiled.query, *(tiled.grid.cut(x, BY_QUERY) for x in (upstream, peak, mean))]
    # A row adds to several tiles of these gradients. It sums the query's and the vector's whole.
    stacked = {"key": tiled.key, "value": tiled.value, "bias": tiled.masks.bias}

    def add_row(first: Index, totals: Gradients) -> Gradients:
        query, upstream, peak, mean = (x.at(first) for x in by_row)
        turned = (turn(regroup(x, problem.key.shape[1])) for x in (query, upstream))
        row = Row(query, upstream, peak, mean, *turned)

        def add_tile(index: Index, totals: Gradients) -> Gradients:
            return {
                name: tiles.add_to(totals[name], index, x)
                if (tiles := stacked.get(name))
                else totals[name] + x
                for name, x in tile_gradients(tiled.at(index), row, index).items()
            }

        new = tiled.along_row(first, add_tile, {**totals, "query": tf.zeros_like(query)})
        return {**new, "query": tiled.query.add_to(totals["query"], first, new["query"])}

    def oriented(name: str, x: Tensor) -> Tensor:
        return turn(x) if name in ("key", "value") else x

    def start(name: str) -> Tensor:
        tiles = tiled.query if name == "query" else stacked.get(name)
        return zero_totals(oriented(name, tiles.stack)) if tiles else tf.zeros_like(sources[name])

    def finish(name: str, total: Tensor) -> Tensor:
        if name not in LAYOUTS:
            return total
        stack = oriented(name, total.stack())
        return tiled.grid.join(stack, ops.shape(sources[name]), LAYOUTS[name])

    totals = tiled.for_each_row(add_row, {name: start(name) for name in sources})
    return {name: finish(name, total) for name, total in totals.items()}


def tile_gradients(tile: Problem, row: Row, index: Index) -> Gradients:
    """One tile's part of each gradient. Those of the keys and values are transposed."""
    heads, bias, additive = tile.key.shape[1], tile.masks.bias, tile.vector is not None
    watched = {} if bias is None else {"bias": bias}
    if additive:
        watched |= {"query": row.query, "key": tile.key, "vector": tile.vector}
    with tf.GradientTape() as tape:
        tape.watch(watched)
        watched["scores"] = pair_scores(row.query, tile.key, tile.vector)
        tape.watch(watched["scores"])
        logits = to_logits(watched["scores"], tile.soft_cap, bias)

    shares = kept = tf.exp(hide_unreadable(logits, tile, index) - row.peak)
    of_shares = dot_scores(row.upstream, tile.value)
    if tile.dropout is not None:
        factors = tile.dropout.factors(dtype_of(shares))
        kept, of_shares = shares * factors, of_shares * factors
    gradients: Gradients = tape.gradient(logits, watched, shares * (of_shares - row.mean))

    of_scores = regroup(gradients.pop("scores"), heads)
    gradients["value"] = row.turned_upstream @ regroup(kept, heads)
    if additive:
        return {**gradients, "key": turn(gradients["key"])}
    of_query = regroup(of_scores @ tile.key, row.query.shape[1])
    return {**gradients, "query": of_query, "key": row.turned_query @ of_scores}
