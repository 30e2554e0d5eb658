"""Boolean masks, in which True means "may be read" and None hides nothing."""

import math

from keras import ops

from keras_attention._backend.portable import per_query, select
from keras_attention._backend.tensors import Tensor, constant, dtype_of, widen


def all_of(*masks: Tensor | None) -> Tensor | None:
    result = None
    for mask in masks:
        if mask is not None:
            result = mask if result is None else ops.logical_and(result, mask)
    return result


def cleared(x: Tensor, mask: Tensor, filling: Tensor | None = None) -> Tensor:
    """Zeros, or the `filling`, where the mask is False. It selects, as NaN times zero is NaN.

    tf2onnx keeps a selection that tests for NaN. In LiteRT's int8 that test never holds, so x stays
    as it is, and finite. The test for infinity in `select` would come out at random there.
    """
    is_hidden = ops.isnan(ops.where(mask, 0.0, math.nan))
    return ops.where(is_hidden, constant(0.0, x) if filling is None else filling, x)


def clear_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return x
    has_heads = len(x.shape) == 4 and len(mask.shape) == 2
    return cleared(x, per_query(mask) if has_heads else ops.expand_dims(mask, -1))


def clear_overflow(x: Tensor, mask: Tensor) -> Tensor:
    """Zeroes only those numbers in the padding that are NaN, or would soon overflow."""
    return select(ops.abs(widen(x)) < 1e18, x, clear_padding(x, mask))


def keep_rows(mask: Tensor | None, new: Tensor, old: Tensor) -> Tensor:
    """`new`, in `old`'s dtype, for the examples that `mask` has; `old` for the others."""
    new = ops.cast(new, dtype_of(old))
    if mask is None:
        return new
    return ops.where(ops.reshape(mask, (-1, *(1 for _ in old.shape[1:]))), new, old)
