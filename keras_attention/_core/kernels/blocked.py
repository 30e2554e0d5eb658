"""Attention in linear memory on JAX and PyTorch: a block of queries at a time.

A block leaves out the keys that a causal mask or a window hides from all its queries. The backward
pass computes each block again (Rabe and Staats, 2021).
"""

import itertools
import math
from collections.abc import Callable

from keras import ops

from keras_attention._backend.modes import on_jax
from keras_attention._backend.tensors import Tensor, dtype_of
from keras_attention._core.attention import Attended, attention
from keras_attention._core.kernels import online
from keras_attention._core.kernels.costs import can_be_cut, in_parts, is_known, tile_of
from keras_attention._core.kernels.results import joined, separated
from keras_attention._core.problem import BATCH, KEYS, QUERIES, TRIANGLE, Diagonals, Layout, Problem
from keras_attention._core.recomputation import recomputed

Mix = Callable[[Problem, Tensor], Tensor]  # of a part, and of the index at which that part begins
HEADS = -1  # one more axis to cut along, which no layout names
BANDS = 8  # of a causal triangle, each of which leaves out the keys after its last query
TILES_IN_A_BLOCK = 8


def supports(problem: Problem, implementation: str) -> bool:
    return can_be_cut(problem) and is_known(problem) and bool(in_parts(problem, implementation))


def run(problem: Problem, implementation: str) -> Attended:
    return separated(in_blocks(problem), problem.needs_log_sum_exp, dtype_of(problem.value))


def in_blocks(problem: Problem) -> Tensor:
    queries, keys = problem.query.shape[2], problem.key.shape[2]
    diagonals = next(filter(None, (x.diagonals for x in problem.modifiers)), None)
    behind, ahead = diagonals or (None, 0)
    examples, heads, rows = block_shape(problem, diagonals)

    def block(problem: Problem, first: Tensor) -> Tensor:
        size = keys if behind is None else problem.query.shape[2] + behind + ahead
        if size < keys:
            problem = part(problem, KEYS, clipped(first - behind, keys - size), size)
        if online.supports(problem):
            return online.mix(problem)
        return recomputed(lambda x: [joined(attention(x))], problem)[0]

    def by_rows(problem: Problem, _: Tensor) -> Tensor:
        if diagonals != TRIANGLE:
            return along(QUERIES, rows, block, problem)
        edges = [*range(0, queries, rows * math.ceil(queries / rows / BANDS)), queries]
        bands = (
            part(part(problem, QUERIES, start, stop - start), KEYS, 0, min(stop, keys))
            for start, stop in itertools.pairwise(edges)
        )
        return ops.concatenate([along(QUERIES, rows, block, band) for band in bands], axis=2)

    return along(BATCH, examples, lambda x, _: along(HEADS, heads, by_rows, x), problem)


def block_shape(problem: Problem, diagonals: Diagonals) -> tuple[int, int, int]:
    """How many examples, heads and queries a block has."""
    (_, heads, queries, width), (_, key_heads, keys, _) = problem.query.shape, problem.key.shape
    rows, _, numbers = tile_of(problem)
    if online.supports(problem):  # which holds one tile of the block at a time
        if diagonals is None or (diagonals == TRIANGLE and queries >= 2 * rows * BANDS):
            rows *= 2  # smaller blocks pay only where they leave out more keys
        per_head = min(rows, queries) * min(keys, online.most_keys(problem))
        heads = heads if heads * per_head <= numbers else heads // key_heads
        return max(1, numbers // (heads * per_head)), heads, rows
    if diagonals and diagonals[0] is not None:
        keys = min(keys, rows + diagonals[0] + diagonals[1])
    per_query = heads * keys * problem.score.numbers_per_pair(width)
    rows = min(queries, max(rows // 2, TILES_IN_A_BLOCK * numbers // per_query))
    return max(1, TILES_IN_A_BLOCK * numbers // (rows * per_query)), heads, rows


def clipped(index: Tensor, most: int) -> Tensor:
    return min(max(index, 0), most) if isinstance(index, int) else ops.clip(index, 0, most)


def place(x: Tensor, layout: Layout, axis: int) -> int | None:
    """Which of x's axes runs along `axis`. One of size 1 broadcasts."""
    own = layout.index(axis) if axis in layout else 1 if layout and axis == HEADS else None
    return own if own is not None and x.shape[own] > 1 else None


def part(problem: Problem, axis: int, start: Tensor, size: int) -> Problem:
    def cut(x: Tensor, layout: Layout) -> Tensor:
        own = place(x, layout, axis)
        if own is None:
            return x
        if isinstance(start, int):
            return x[(*[slice(None)] * own, slice(start, start + size))]
        corner = [start if i == own else 0 for i in range(len(x.shape))]
        return ops.slice(x, corner, [size if i == own else n for i, n in enumerate(x.shape)])

    return problem.map(cut)


def along(axis: int, size: int, mix: Mix, problem: Problem) -> Tensor:
    """`mix` of each `size` examples, heads or queries, joined."""
    mix_axis = {BATCH: 0, HEADS: 1, QUERIES: 2}[axis]
    length = problem.query.shape[mix_axis]
    if length <= size:
        return mix(problem, 0)
    count, spare = divmod(length, size)
    if spare:
        first, last = (
            part(problem, axis, 0, length - spare),
            part(problem, axis, length - spare, spare),
        )
        return ops.concatenate([along(axis, size, mix, first), mix(last, length - spare)], mix_axis)

    def stacked(x: Tensor, own: int) -> Tensor:
        return ops.moveaxis(
            ops.reshape(x, (*x.shape[:own], count, -1, *x.shape[own + 1 :])), own, 0
        )

    def one(blocks: list[Tensor]) -> Tensor:
        start, rest = blocks[0], iter(blocks[1:])
        own = problem.map(lambda x, layout: x if place(x, layout, axis) is None else next(rest))
        return mix(own, start)

    places = [(x, place(x, layout, axis)) for x, layout in problem.tensors()]
    stacks = [stacked(x, own) for x, own in places if own is not None]
    if not on_jax():
        blocks = zip(range(0, length, size), *map(ops.unstack, stacks), strict=True)
        return ops.concatenate([one([*x]) for x in blocks], mix_axis)
    mixes = ops.moveaxis(ops.map(one, [ops.arange(0, length, size), *stacks]), 0, mix_axis)
    return ops.reshape(mixes, (*problem.query.shape[:3], -1))
