"""The equation, which every layer shares:

    weights = softmax(modify(scale · score(query, key)))
    mix = dropout(weights) @ value

The kernels give the same mix without ever holding all the weights.
"""

import math
from collections.abc import Sequence

from keras import ops

from keras_attention._core.dropout import Dropout
from keras_attention._core.heads import grouped_matmul
from keras_attention._core.kernels.tiled.gradient import tiled_mix
from keras_attention._core.kernels.tiled.grid import at_least_one
from keras_attention._core.portable import select, softmax
from keras_attention._core.problem import Modifier, Problem, Score, modify
from keras_attention._core.recomputation import recomputed
from keras_attention._core.tensorflow_ops import on_tensorflow
from keras_attention._core.tensors import Tensor, constant, dtype_of, widen

IMPLEMENTATIONS = ("auto", "plain", "tiled")


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    score: Score,
    scale: Tensor | None = None,
    modifiers: Sequence[Modifier] = (),
    dropout: Dropout | None = None,
    implementation: str = "plain",
    needs_weights: bool = False,
) -> tuple[Tensor, Tensor]:
    """The mix, and the weights before dropout, which may be None unless it `needs_weights`.

    `query` is (batch, heads, queries, width). `key` and `value` are (batch, heads, keys, width),
    and may have fewer heads. The weights are (batch, heads, queries, keys).
    """
    query, key = widen(query), widen(key)
    if scale is not None:
        score, query = score.scaled(query, scale)
    problem = Problem(query, key, value, score, tuple(modifiers), dropout)
    if is_one_step(problem) and recomputing_pays(problem, implementation):
        return plain(problem, *recomputed(lambda x: [x.score(x.query, x.key)], problem.of_scores()))
    use_tiles = not needs_weights and tiles_pay(problem, implementation)
    if use_tiles is False:
        return plain(problem)
    return tiled_mix(problem, use_tiles, otherwise=lambda problem: plain(problem)[0]), None


def plain(problem: Problem, scores: Tensor | None = None) -> tuple[Tensor, Tensor]:
    scores = problem.score(problem.query, problem.key) if scores is None else scores
    logits, has_keys = hide(*modify(scores, problem.modifiers))
    weights = softmax(logits)
    mix = mixed(weights, problem)
    if has_keys is not None:
        # Clearing the mix separately saves a pass over the weights when no one asks for them.
        mix = ops.where(has_keys, mix, constant(0.0, mix))
        weights = ops.where(has_keys, weights, constant(0.0, weights))
    return mix, weights


def hide(logits: Tensor, allowed: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """-inf for each hidden pair, and whether each query has a key left.

    A softmax over nothing but -inf is NaN, so an empty row gets zeros, and must lose its weights.
    """
    if allowed is None:
        return logits, None
    has_keys = ops.any(allowed, axis=-1, keepdims=True)
    hidden = ops.where(has_keys, constant(-math.inf, logits), constant(0.0, logits))
    return select(allowed, logits, hidden), has_keys


def mixed(weights: Tensor, problem: Problem) -> Tensor:
    kept = weights if problem.dropout is None else problem.dropout(weights)
    return grouped_matmul(ops.cast(kept, dtype_of(problem.value)), problem.value)


def is_one_step(problem: Problem) -> bool:
    """Its scores are linear in the keys already."""
    return bool(problem.query.shape[2] == 1)


def recomputing_pays(problem: Problem, implementation: str) -> bool:
    """Whether a decoder had better not keep, for every step, what lies behind its scores."""
    return implementation != "plain" and problem.score.numbers_per_pair(problem.query.shape[3]) > 1


def tiles_pay(problem: Problem, implementation: str) -> Tensor:
    """A Python boolean, or a tensor if it depends on lengths that are not known yet."""
    is_empty = any(size == 0 for x in (problem.query, problem.key) for size in x.shape)
    if implementation == "plain" or is_empty or is_one_step(problem) or not on_tensorflow():
        return False
    (_, _, queries, width), keys = ops.shape(problem.query), ops.shape(problem.key)[2]
    # Not queries · keys, which can overflow an int32.
    most_queries = problem.score.most_plain_pairs(width) // at_least_one(keys)
    return implementation == "tiled" or queries > most_queries
