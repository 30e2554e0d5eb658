"""The equation, which every layer shares:

    weights = softmax(modify(scale · score(query, key)))
    mix = dropout(weights) @ value

The kernels give the same mix without ever holding all the weights.
"""

import math
from typing import NamedTuple

from keras import ops

from keras_attention._backend.modes import is_being_saved, is_for_xla, is_taped
from keras_attention._backend.portable import select, softmax
from keras_attention._backend.tensors import Tensor, constant, dtype_of, widen
from keras_attention._core.heads import grouped_matmul
from keras_attention._core.problem import Problem, modify


class Attended(NamedTuple):
    """What the equation and every kernel return. The last two may be None if not needed."""

    mix: Tensor  # (batch, heads, queries, value width)
    weights: Tensor | None = None  # (batch, heads, queries, keys), before dropout
    log_sum_exp: Tensor | None = None  # (batch, heads, queries, 1), and -inf for an empty row


def attention(problem: Problem, scores: Tensor | None = None) -> Attended:
    if scores is None:
        scores = problem.score(problem.query, problem.key)
    logits, allowed = modify(scores, problem.modifiers)
    if allowed is not None and may_be_quantized(problem):
        weights = softmax_in_range(logits, allowed)
        return Attended(mixed(weights, problem), weights)
    logits, has_keys = (logits, None) if allowed is None else hide(logits, allowed)
    weights = softmax(logits)
    mix = mixed(weights, problem)
    total = ops.logsumexp(logits, -1, keepdims=True) if problem.needs_log_sum_exp else None
    if has_keys is not None:
        # Clearing the mix separately saves a pass over the weights when no one asks for them.
        mix = ops.where(has_keys, mix, constant(0.0, mix))
        weights = ops.where(has_keys, weights, constant(0.0, weights))
        total = None if total is None else select(has_keys, total, constant(-math.inf, total))
    return Attended(mix, weights, total)


def with_sinks(result: Attended, sinks: Tensor) -> Attended:
    """As if each head had one more key, with no value, whose logit is its entry of `sinks`."""
    total = result.log_sum_exp
    sinks = ops.reshape(ops.cast(sinks, dtype_of(total)), (1, -1, 1, 1))
    # An empty row's -inf, less a sink of -inf, would be NaN.
    log_odds = ops.maximum(total, constant(-1e30, total)) - sinks
    # With AVX-512, LiteRT's sigmoid of a huge number is NaN.
    kept = ops.sigmoid(ops.clip(log_odds, constant(-1e3, log_odds), constant(1e3, log_odds)))
    mix = ops.cast(widen(result.mix) * kept, dtype_of(result.mix))
    return Attended(mix, None if result.weights is None else result.weights * kept)


def hide(logits: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """-inf for each hidden pair, and whether each query has a key left.

    A softmax over nothing but -inf is NaN, so an empty row gets zeros, and must lose its weights.
    """
    has_keys = ops.any(allowed, axis=-1, keepdims=True)
    hidden = ops.where(has_keys, constant(-math.inf, logits), constant(0.0, logits))
    return select(allowed, logits, hidden), has_keys


def may_be_quantized(problem: Problem) -> bool:
    """Whether it is inference in a SavedModel, with no infinity that would spoil int8 anyway."""
    if not is_being_saved() or is_for_xla() or is_taped():
        return False
    return not (problem.needs_log_sum_exp or any(x.may_add_infinity for x in problem.modifiers))


def softmax_in_range(logits: Tensor, allowed: Tensor) -> Tensor:
    """The masked softmax without -inf, beside which all other logits would round to one int8.

    A hidden key scores just enough below its row to vanish from a float32 sum, and then loses its
    weight. That takes three more passes over the logits.
    """
    logits = select(allowed, logits)
    least = ops.stop_gradient(ops.min(logits, axis=-1, keepdims=True))  # which is at most 0
    gap = 25.0 if dtype_of(logits) == "float32" else 50.0
    weights = softmax(ops.where(allowed, logits, 1.01 * least - gap))
    # Not `ops.where`: LiteRT rounds its input to int8 here, even if told to keep it in float32.
    return weights * ops.cast(allowed, dtype_of(weights))


def mixed(weights: Tensor, problem: Problem) -> Tensor:
    kept = weights if problem.dropout is None else problem.dropout(weights)
    return grouped_matmul(ops.cast(kept, dtype_of(problem.value)), problem.value)
