"""A block of masked dot-product attention for JAX on a CPU: an online softmax over tiles of keys.

Its derivative is written by hand, so that the backward pass goes over each tile once. It is a
forward-mode rule, which JAX transposes itself. With a backward rule, `jax.jvp` would not work.
"""

import dataclasses
import math
from collections.abc import Callable

from keras import ops

from keras_attention._backend.devices import on_accelerator
from keras_attention._backend.gradients import fold_without_keeping, with_tangent
from keras_attention._backend.modes import computed_once, on_jax
from keras_attention._backend.tensors import Nest, Tensor, dtype_of
from keras_attention._core.heads import grouped_matmul, regroup, transposed
from keras_attention._core.modifiers import Mask
from keras_attention._core.problem import KEYS, Problem, TileAxes, modify


def supports(problem: Problem) -> bool:
    return (
        on_jax()
        and not on_accelerator(problem.query)
        and problem.is_masked_dot_product
        and {*map(dtype_of, problem.sources())} == {"float32"}
    )


def most_keys(problem: Problem) -> int:
    """Of a tile. With one head, it then stays in the processor's cache."""
    return 2 * problem.score.TILE[1]


def mix(problem: Problem) -> Tensor:
    tiled = in_tiles(problem)

    def forward_of(*tensors: Tensor) -> tuple[Tensor, Nest]:
        return forward(tiled.with_tensors(tensors))

    def tangent_of(tensors: list[Tensor], result: Tensor, kept: Nest, changes: Nest) -> Tensor:
        return tangent(tiled.with_tensors(tensors), result, *kept, *changes[:3])

    return with_tangent(forward_of, tangent_of)(*(x for x, _ in tiled.tensors()))


def in_tiles(problem: Problem) -> Problem:
    """Each tensor that runs along the keys gets a first axis of tiles. The keys are transposed."""
    keys = problem.key.shape[2]
    count = math.ceil(keys / most_keys(problem))
    size = math.ceil(keys / count)
    if spare := count * size - keys:  # padded with False, this mask hides the last tile's padding
        edge = Mask(ops.ones((1, 1, 1, keys), "bool"))
        problem = dataclasses.replace(problem, modifiers=(*problem.modifiers, edge))

    def stacked(x: Tensor, axes: TileAxes) -> Tensor:
        if KEYS not in axes or x.shape[axes.index(KEYS)] != keys:
            return x
        axis = axes.index(KEYS)
        x = ops.pad(x, [(0, spare * (i == axis)) for i in range(4)])
        x = ops.reshape(x, (*x.shape[:axis], count, size, *x.shape[axis + 1 :]))
        return ops.moveaxis(x, axis, 0)

    tiled = problem.map(stacked)
    return dataclasses.replace(tiled, key=computed_once(ops.swapaxes(tiled.key, -1, -2)))


def over_tiles(tiled: Problem, step: Callable[..., Nest], start: Nest, *stacks: Tensor) -> Nest:
    """Folds `step(so_far, scores, tile, *tiles of the stacks)`. A hidden score is -inf."""

    def one(so_far: Nest, slices: list[Tensor]) -> Nest:
        own = iter(slices)
        tile = tiled.map(lambda x, _: next(own) if len(x.shape) == 5 else x)
        scores, allowed = modify(grouped_matmul(tile.query, tile.key), tile.modifiers)
        scores = scores if allowed is None else ops.where(allowed, scores, -math.inf)
        return step(so_far, scores, tile, *own)

    own_stacks = [x for x, _ in tiled.tensors() if len(x.shape) == 5]
    return fold_without_keeping(one, start, [*own_stacks, *stacks])


def forward(tiled: Problem) -> tuple[Tensor, Nest]:
    """The mix and, for each query, its largest score and 1 / Σ exp(score - largest)."""

    def add(so_far: Nest, scores: Tensor, tile: Problem) -> Nest:
        mixed, peak, total = so_far
        new_peak = ops.stop_gradient(ops.maximum(peak, ops.max(scores, -1, keepdims=True)))
        shares, shrink = ops.exp(scores - new_peak), ops.exp(peak - new_peak)
        total = total * shrink + ops.sum(shares, -1, keepdims=True)
        return mixed * shrink + grouped_matmul(shares, tile.value), new_peak, total

    widths = tiled.value.shape[-1], 1
    mixed, zeros = (ops.zeros((*tiled.query.shape[:3], n), "float32") for n in widths)
    # The peak starts finite, as -inf minus -inf is NaN.
    mixed, peak, total = over_tiles(tiled, add, (mixed, zeros - 3e38, zeros))
    share = 1 / ops.where(total == 0, 1, total)
    return mixed * share, (peak, share)


def tangent(
    tiled: Problem, result: Tensor, peak: Tensor, share: Tensor, of_query: Tensor, *others: Tensor
) -> Tensor:
    """With weights W and a change dS of the scores: (W dS) @ V - Σ(W dS) · result + W @ dV."""

    def add(
        so_far: Tensor, scores: Tensor, tile: Problem, of_key: Tensor, of_value: Tensor
    ) -> Tensor:
        shares = ops.exp(scores - peak)
        change = shares * (grouped_matmul(of_query, tile.key) + grouped_matmul(tile.query, of_key))
        by_scores = grouped_matmul(change, tile.value) - ops.sum(change, -1, keepdims=True) * result
        # In this order the backward pass transposes the gradient, and not the larger weights.
        flipped, grouped = computed_once(transposed(of_value)), regroup(shares, of_value.shape[1])
        by_values = transposed(computed_once(ops.einsum("bhdk,bhqk->bhdq", flipped, grouped)))
        return so_far + by_scores + regroup(by_values, result.shape[1])

    return share * over_tiles(tiled, add, ops.zeros_like(result), *others)
