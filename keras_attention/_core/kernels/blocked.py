"""Attention in linear memory on JAX and PyTorch: a block of queries at a time, with all its keys.

The backward pass computes each block again (Rabe and Staats, 2021).
"""

import itertools
import math
from collections.abc import Callable

from keras import ops

from keras_attention._backend.modes import on_jax
from keras_attention._backend.tensors import Tensor, dtype_of
from keras_attention._core.attention import Attended, attention
from keras_attention._core.kernels.costs import can_be_cut, in_parts, is_known, tile_of
from keras_attention._core.kernels.results import joined, separated
from keras_attention._core.problem import BATCH, KEYS, QUERIES, Layout, Problem
from keras_attention._core.recomputation import recomputed

Mix = Callable[[Problem], Tensor]
BANDS = 4  # of a causal triangle, each of which leaves out the keys after its last query
TILES_IN_A_BLOCK = 8


def supports(problem: Problem, implementation: str) -> bool:
    return can_be_cut(problem) and is_known(problem) and bool(in_parts(problem, implementation))


def run(problem: Problem, implementation: str) -> Attended:
    return separated(in_blocks(problem), problem.needs_log_sum_exp, dtype_of(problem.value))


def in_blocks(problem: Problem) -> Tensor:
    def block(problem: Problem) -> Tensor:
        return recomputed(lambda x: [joined(attention(x))], problem)[0]

    def blocked(problem: Problem) -> Tensor:
        (_, heads, queries, width), keys = problem.query.shape, problem.key.shape[2]
        rows, _, numbers = tile_of(problem)
        per_query = heads * keys * problem.score.numbers_per_pair(width)
        rows = min(queries, max(rows // 2, TILES_IN_A_BLOCK * numbers // per_query))
        examples = max(1, TILES_IN_A_BLOCK * numbers // (rows * per_query))
        return along(BATCH, examples, lambda x: along(QUERIES, rows, block, x), problem)

    queries, rows = problem.query.shape[2], tile_of(problem)[0]
    if not any(modifier.is_triangle for modifier in problem.modifiers):
        return blocked(problem)
    edges = [*range(0, queries, rows * math.ceil(queries / rows / BANDS)), queries]
    bands = (
        part(part(problem, QUERIES, start, stop), KEYS, 0, stop)
        for start, stop in itertools.pairwise(edges)
    )
    return ops.concatenate([blocked(band) for band in bands], axis=2)


def place(x: Tensor, layout: Layout, axis: int) -> int | None:
    """Which of x's axes runs along `axis`. One of size 1 broadcasts."""
    return layout.index(axis) if axis in layout and x.shape[layout.index(axis)] > 1 else None


def part(problem: Problem, axis: int, start: int, stop: int) -> Problem:
    def cut(x: Tensor, layout: Layout) -> Tensor:
        own = place(x, layout, axis)
        return x if own is None else x[(*[slice(None)] * own, slice(start, stop))]

    return problem.map(cut)


def along(axis: int, size: int, mix: Mix, problem: Problem) -> Tensor:
    """`mix` of each `size` examples, or queries, joined."""
    mix_axis = 0 if axis == BATCH else 2
    length = problem.query.shape[mix_axis]
    if length <= size:
        return mix(problem)
    if spare := length % size:
        first, last = (part(problem, axis, *x) for x in ((0, -spare), (-spare, length)))
        return ops.concatenate([along(axis, size, mix, first), mix(last)], axis=mix_axis)

    def stacked(x: Tensor, own: int) -> Tensor:
        return ops.moveaxis(ops.reshape(x, (*x.shape[:own], -1, size, *x.shape[own + 1 :])), own, 0)

    def one(blocks: list[Tensor]) -> Tensor:
        rest = iter(blocks)
        return mix(
            problem.map(lambda x, layout: x if place(x, layout, axis) is None else next(rest))
        )

    places = [(x, place(x, layout, axis)) for x, layout in problem.tensors()]
    stacks = [stacked(x, own) for x, own in places if own is not None]
    if not on_jax():
        return ops.concatenate(
            [one([*x]) for x in zip(*map(ops.unstack, stacks), strict=True)], mix_axis
        )
    mixes = ops.moveaxis(ops.map(one, stacks), 0, mix_axis)
    return ops.reshape(mixes, (*problem.query.shape[:3], -1))
