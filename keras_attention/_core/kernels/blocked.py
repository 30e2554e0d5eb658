"""Attention in linear memory on JAX and PyTorch: a block of queries at a time.

A block leaves out the keys that a causal mask or a window hides from all its queries. The backward
pass computes each block again (Rabe and Staats, 2021).
"""

import itertools
import math
from collections.abc import Callable

from keras import ops

from keras_attention._backend.scan import scan
from keras_attention._backend.tensors import Nest, Tensor, dtype_of
from keras_attention._core.attention import Attended, attention
from keras_attention._core.kernels import online
from keras_attention._core.kernels.costs import can_be_cut, in_parts, is_known, tile_of
from keras_attention._core.kernels.results import joined, separated
from keras_attention._core.problem import BATCH, HEADS, KEYS, QUERIES, TRIANGLE, Diagonals, Problem
from keras_attention._core.recomputation import recomputed

Mix = Callable[[Problem, Tensor], Tensor]  # of a part, and of the index at which that part begins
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
            problem = problem.sliced(KEYS, clipped(first - behind, keys - size), size)
        if online.supports(problem):
            return online.mix(problem)
        return recomputed(lambda x: [joined(attention(x))], problem)[0]

    def by_rows(problem: Problem, _: Tensor) -> Tensor:
        if diagonals != TRIANGLE:
            return along(QUERIES, rows, block, problem)
        edges = [*range(0, queries, rows * math.ceil(queries / rows / BANDS)), queries]
        bands = (
            problem.sliced(QUERIES, start, stop - start).sliced(KEYS, 0, min(stop, keys))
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


def along(axis: int, size: int, mix: Mix, problem: Problem) -> Tensor:
    """`mix` of each `size` examples, heads or queries, joined."""
    mix_axis = {BATCH: 0, HEADS: 1, QUERIES: 2}[axis]
    length = problem.query.shape[mix_axis]
    if not isinstance(length, int) or length <= size:  # JAX's exports leave the batch open
        return mix(problem, 0)
    count, spare = divmod(length, size)
    if spare:
        even = length - spare
        first = along(axis, size, mix, problem.sliced(axis, 0, even))
        return ops.concatenate([first, mix(problem.sliced(axis, even, spare), even)], mix_axis)

    def stacked(x: Tensor, own: int | None) -> Tensor | None:
        if own is None:
            return None
        x = ops.reshape(x, (*x.shape[:own], count, -1, *x.shape[own + 1 :]))
        return ops.moveaxis(x, own, 0)

    def one(i: Tensor, _: Nest, blocks: list[Tensor | None]) -> tuple[Nest, list[Tensor]]:
        pairs = zip(blocks, problem.tensors(), strict=True)
        block = problem.with_tensors(whole if x is None else x for x, (whole, _) in pairs)
        return (), [mix(block, i * size)]

    stacks = [stacked(x, own) for x, own in problem.along(axis)]
    _, (mixes,) = scan(one, (), stacks, (), None, axis=0)
    return ops.reshape(ops.moveaxis(mixes, 0, mix_axis), (*problem.query.shape[:3], -1))
