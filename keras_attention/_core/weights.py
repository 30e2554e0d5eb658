"""From scores to weights to a mix: the steps that every mechanism shares."""

import math

from keras import ops

from keras_attention._core.dropout import Dropout
from keras_attention._core.heads import grouped_matmul
from keras_attention._core.masks import Band, Masks, readable, select
from keras_attention._core.tensors import Tensor, constant, dtype_of


def to_logits(scores: Tensor, soft_cap: float | None, bias: Tensor | None) -> Tensor:
    """Caps scaled scores, then adds the bias."""
    if soft_cap is not None:
        scores = soft_cap * ops.tanh(scores / soft_cap)
    return scores if bias is None else scores + bias


def weigh_and_mix(
    scores: Tensor,
    value: Tensor,
    masks: Masks,
    band: Band,
    soft_cap: float | None,
    dropout: Dropout | None,
) -> tuple[Tensor, Tensor]:
    """The plain path. Returns the mix, and the weights before dropout.

    `scores` is (batch, heads, queries, keys), already scaled, and `value` is
    (batch, value heads, keys, width).
    """
    logits = to_logits(scores, soft_cap, masks.bias)
    allowed = readable(masks, band)
    if allowed is not None:
        # A softmax over nothing but -inf is NaN, so an empty row gets zeros here, and loses its
        # (uniform) weights below.
        has_keys = ops.any(allowed, axis=-1, keepdims=True)
        hidden = ops.where(has_keys, constant(-math.inf, logits), constant(0.0, logits))
        logits = select(allowed, logits, hidden)
    weights = softmax(logits)
    kept = weights if dropout is None else weights * dropout.factors(dtype_of(weights))
    mix = grouped_matmul(ops.cast(kept, dtype_of(value)), value)
    if allowed is not None:
        # Clearing the mix separately saves a pass over the weights when no one asks for them.
        mix = ops.where(has_keys, mix, constant(0.0, mix))
        weights = ops.where(has_keys, weights, constant(0.0, weights))
    return mix, weights


def softmax(logits: Tensor) -> Tensor:
    # `ops.softmax` warns about an axis of size 1, and a single key is no mistake here.
    if logits.shape[-1] in (0, 1):
        return ops.exp(logits - logits)
    return ops.softmax(logits, axis=-1)
