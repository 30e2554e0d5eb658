"""Masked attention without gradients, in a form that XLA runs as one fused call on a CPU.

XLA fuses product, softmax and product if a mask is added to the scores or caps them, but not if it
selects among them. A cap of -inf hides every score but NaN, so keys that give one are cleared.
"""

import dataclasses
import math

from keras import ops

from keras_attention._backend.tensors import constant, dtype_of
from keras_attention._core.attention import Attended, attention
from keras_attention._core.heads import transposed
from keras_attention._core.kernels.costs import in_parts, is_masked_inference
from keras_attention._core.problem import Problem, modify

LEAST_PAIRS = 2**20  # fewer scores stay in the processor's cache, and gain nothing
LARGEST_KEY = 1e30  # whose products with a query do not overflow


def supports(problem: Problem, implementation: str) -> bool:
    return (
        is_masked_inference(problem)
        and dtype_of(problem.query) == "float32"
        and math.prod(problem.query.shape[:3]) * problem.key.shape[2] >= LEAST_PAIRS
        and not in_parts(problem, implementation)
    )


def run(problem: Problem, implementation: str) -> Attended:
    query, key = problem.query, problem.key
    _, allowed = modify(None, problem.modifiers)
    has_keys = ops.any(allowed, axis=-1, keepdims=True)
    is_sound = ops.sum(ops.abs(key), axis=-1, keepdims=True) < LARGEST_KEY
    # A cleared key scores +inf, so a query that may read it still gets NaN.
    extra = transposed(ops.where(is_sound, 0.0, math.inf))
    extra = ops.repeat(extra, query.shape[1] // key.shape[1], axis=1)
    scores = problem.score(query, ops.where(is_sound, key, 0.0)) + extra
    cap = ops.where(allowed, math.inf, ops.where(has_keys, -math.inf, 0.0))
    mix = attention(dataclasses.replace(problem, modifiers=()), ops.minimum(scores, cap)).mix
    return Attended(ops.where(has_keys, mix, constant(0.0, mix)))
