"""A decode step on a long cache, which reads only the blocks up to the last key that it may read.

XLA needs a cache of fixed size, and most of it may still be empty.
"""

import dataclasses

from keras import ops

from keras_attention._backend.modes import tf
from keras_attention._backend.tensors import Tensor, dtype_of, wide_dtype, widen
from keras_attention._core.attention import Attended, attention
from keras_attention._core.kernels.costs import is_masked_inference
from keras_attention._core.problem import KEYS, Problem, modify

BLOCK, LEAST_BLOCKS, MOST_QUERIES = 128, 4, 32
MOST_FILLED = 5 / 8  # a block must be copied to be read, so a fuller cache is read whole


def supports(problem: Problem, implementation: str) -> bool:
    queries, keys = problem.query.shape[2], problem.key.shape[2]
    return (
        is_masked_inference(problem)
        and queries <= MOST_QUERIES
        and keys % BLOCK == 0
        and keys >= LEAST_BLOCKS * BLOCK
    )


def run(problem: Problem, implementation: str) -> Attended:
    keys, dtype = problem.key.shape[2], dtype_of(problem.value)
    _, allowed = modify(None, problem.modifiers)
    end = ops.max(ops.where(allowed, ops.arange(1, keys + 1, dtype="int32"), 0))
    is_full = end > int(MOST_FILLED * keys)
    mix = tf.cond(is_full, lambda: widen(attention(problem).mix), lambda: up_to(end, problem))
    return Attended(ops.cast(mix, dtype))


def up_to(end: Tensor, problem: Problem) -> Tensor:
    """Each block's mix counts by the block's share of the softmax's denominator."""
    problem = dataclasses.replace(problem, needs_log_sum_exp=True)

    def add_block(start: Tensor, mix: Tensor, peak: Tensor, total: Tensor) -> tuple[Tensor, ...]:
        block = attention(problem.sliced(KEYS, start, BLOCK))
        new_peak = ops.maximum(peak, block.log_sum_exp)
        old, new = ops.exp(peak - new_peak), ops.exp(block.log_sum_exp - new_peak)
        return start + BLOCK, old * mix + new * widen(block.mix), new_peak, old * total + new

    rows, dtype = problem.query.shape[:3], tf.as_dtype(wide_dtype(dtype_of(problem.query)))
    total = tf.zeros((*rows, 1), dtype)
    first = 0, tf.zeros((*rows, problem.value.shape[3]), dtype), total + dtype.min, total
    _, mix, _, total = tf.while_loop(
        lambda start, *_: start < end,
        add_block,
        first,
        maximum_iterations=problem.key.shape[2] // BLOCK,  # without it, XLA has no gradient
    )
    return mix / ops.maximum(total, 1)  # the total is at least 1, or 0 for an empty row
