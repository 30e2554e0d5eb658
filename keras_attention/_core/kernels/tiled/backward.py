"""The backward pass, which computes each tile again rather than store it (Dao et al., 2022).

The gradients of keys and values are summed transposed: XLA's fast products take no transposed left
operand, and this way only a row's queries need transposing, once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

from keras_attention._backend.modes import tf
from keras_attention._backend.tensors import Tensor, is_floating, widen
from keras_attention._core.heads import grouped_matmul, regroup, transposed
from keras_attention._core.kernels.tiled.grid import Index, zero_totals
from keras_attention._core.kernels.tiled.tiles import TiledProblem, masked_logits
from keras_attention._core.problem import BY_KEY, BY_QUERY, ByHand, Problem, modify


class RowTerms(NamedTuple):
    """What all the tiles of one row share."""

    query: Tensor
    upstream: Tensor
    mean: Tensor
    transposed_upstream: Tensor
    by_hand: ByHand | None

    @classmethod
    def of(cls, problem: Problem, query: Tensor, upstream: Tensor, mean: Tensor) -> "RowTerms":
        heads, upstream = problem.key.shape[1], tf.cast(upstream, query.dtype)
        flipped = transposed(regroup(upstream, heads))
        return cls(query, upstream, mean, flipped, problem.score.by_hand(query, heads))


def whole_backward(problem: Problem, mix: Tensor, weights: Tensor, upstream: Tensor) -> Any:
    """The whole matrix as one tile, whose weights are known."""
    mean = tf.reduce_sum(upstream * mix, axis=-1, keepdims=True)
    row = RowTerms.of(problem, problem.query, upstream, mean)
    of_query, of_key, of_value, *others = tile_gradients(problem, row, lambda *_: weights)
    found = of_query, transposed(of_key), transposed(of_value), *others
    return [tf.cast(new, x.dtype) for new, x in zip(found, problem.sources(), strict=True)]


def backward(
    problem: Problem, mix: Tensor, peak: Tensor, share: Tensor, upstream: Tensor
) -> list[Tensor]:
    tiled = TiledProblem(problem)
    stacks = [tiles for tiles in tiled.stacks if is_floating(tiles.stack)]
    # A weight is exp(logit - peak) · share. Putting `share` here saves a pass over every tile.
    upstream *= share
    of_total = 0.0
    if problem.needs_log_sum_exp:  # whose gradient for a logit is that logit's weight
        mix, upstream, of_total = mix[..., :-1], upstream[..., :-1], upstream[..., -1:]
    mean = tf.reduce_sum(upstream * mix, axis=-1, keepdims=True) - of_total
    by_row = [tiled.query, *(tiled.grid.cut(x, BY_QUERY) for x in (upstream, peak, mean))]

    def add_row(first: Index, totals: list[Tensor]) -> list[Tensor]:
        query, upstream, peak, mean = (x.at(first) for x in by_row)
        row = RowTerms.of(problem, query, upstream, mean)

        def add_tile(index: Index, totals: list[Tensor]) -> list[Tensor]:
            def weigh(logits: Tensor, allowed: Tensor | None) -> Tensor:
                return tf.exp(masked_logits(logits, allowed, index) - peak)

            of_query, *others = tile_gradients(tiled.at(index), row, weigh)
            parts = zip(stacks[1:], totals[1:], others, strict=True)
            return [totals[0] + of_query, *(x.add_to(total, index, new) for x, total, new in parts)]

        start = [widen(tf.zeros_like(query)), *totals[1:]]
        of_query, *others = tiled.along_row(first, add_tile, start)
        return [tiled.query.add_to(totals[0], first, of_query), *others]

    all_axes = [axes for x, axes in problem.tensors() if is_floating(x)]

    def oriented(stack: Tensor, i: int) -> Tensor:
        return tf.linalg.matrix_transpose(stack) if all_axes[i] == BY_KEY else stack

    start = [zero_totals(oriented(tiles.stack, i)) for i, tiles in enumerate(stacks)]
    totals = tiled.for_each_row(add_row, start)
    return [
        tiled.grid.join(oriented(tf.cast(totals[i].stack(), x.dtype), i), ops.shape(x), all_axes[i])
        for i, x in enumerate(problem.sources())
    ]


def tile_gradients(tile: Problem, row: RowTerms, weigh: Callable[..., Tensor]) -> list[Tensor]:
    """One tile's part of the gradient of each source. `weigh` takes what `modify` gives."""
    scored = [row.query, tile.key, *tile.score.sources()]
    others = tile.sources()[len(scored) + 1 :]  # after those and the value
    scores, pull_back = row.by_hand(tile.key) if row.by_hand else (None, None)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(others if pull_back else [*scored, *others])
        scores = scores if pull_back else tile.score(row.query, tile.key)
        tape.watch(scores)
        logits, allowed = modify(scores, tile.modifiers)

    shares = kept = weigh(logits, allowed)
    of_shares = widen(grouped_matmul(row.upstream, transposed(tile.value)))
    if tile.dropout is not None:
        factors = tile.dropout.factors(shares.dtype.name)
        kept, of_shares = shares * factors, of_shares * factors
    of_value = row.transposed_upstream @ regroup(tf.cast(kept, tile.value.dtype), tile.key.shape[1])

    of_logits = shares * (of_shares - row.mean)
    wanted = [[scores] if pull_back else scored, others]
    found = tape.gradient(logits, wanted, of_logits, unconnected_gradients="zero")
    own, of_others = tf.nest.map_structure(tf.convert_to_tensor, found)
    of_query, of_key, *of_own = (
        pull_back(*own) if pull_back else (own[0], transposed(own[1]), *own[2:])
    )
    return [widen(x) for x in (of_query, of_key, of_value, *of_own, *of_others)]
