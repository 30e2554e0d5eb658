"""The equation, which every layer shares:

    weights = softmax(modify(scale · score(query, key)))
    mix = dropout(weights) @ value

The kernels give the same mix without ever holding all the weights.
"""

import math
from collections.abc import Sequence

from keras import ops

from keras_attention._backend.modes import on_tensorflow
from keras_attention._backend.portable import select, softmax
from keras_attention._backend.tensors import Tensor, constant, dtype_of, widen
from keras_attention._core.costs import FEW_KEYS, is_too_large, wants_gradients
from keras_attention._core.dropout import Dropout
from keras_attention._core.heads import grouped_matmul
from keras_attention._core.kernels.blocked import fused_or_blocked_mix
from keras_attention._core.problem import Modifier, Problem, Score, modify
from keras_attention._core.recomputation import recomputed

if on_tensorflow():
    from keras_attention._core.kernels.tiled.gradient import tiled_mix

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
    # bfloat16 has float32's range, so its products cannot overflow. Those of float16 can.
    if not (score.is_dot_product and dtype_of(query) == dtype_of(key) == "bfloat16"):
        query, key = widen(query), widen(key)
    if scale is not None:
        score, query = score.scaled(query, scale)
    problem = Problem(query, key, value, score, tuple(modifiers), dropout)

    if implementation == "plain" or any(size == 0 for x in (query, key) for size in x.shape):
        return plain(problem)
    if query.shape[2] == 1:
        return one_step(problem)
    if needs_weights:
        return plain(problem)
    with_gradients = wants_gradients(problem)

    def in_parts(problem: Problem) -> Tensor:
        return implementation == "tiled" or is_too_large(problem, with_gradients)

    kernel = tiled_mix if on_tensorflow() else fused_or_blocked_mix
    return kernel(problem, in_parts, plain), None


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


def one_step(problem: Problem) -> tuple[Tensor, Tensor]:
    """A decoder had better not keep, for every step, a vector for each key."""
    keys, width = problem.key.shape[2:]
    if problem.score.numbers_per_pair(width) == 1 or (isinstance(keys, int) and keys <= FEW_KEYS):
        return plain(problem)
    scoring = Problem(problem.query, problem.key, None, problem.score)
    return plain(problem, *recomputed(lambda x: [x.score(x.query, x.key)], scoring))
