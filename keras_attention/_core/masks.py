"""Boolean masks, in which True means "may be read" and None hides nothing."""

from keras import ops

from keras_attention._backend.portable import per_query, select
from keras_attention._backend.tensors import Tensor, dtype_of, widen


def all_of(*masks: Tensor | None) -> Tensor | None:
    result = None
    for mask in masks:
        if mask is not None:
            result = mask if result is None else ops.logical_and(result, mask)
    return result


def clear_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return x
    has_heads = len(x.shape) == 4 and len(mask.shape) == 2
    return select(per_query(mask) if has_heads else ops.expand_dims(mask, -1), x)


def clear_overflow(x: Tensor, mask: Tensor) -> Tensor:
    """Zeroes only those numbers in the padding that are NaN, or would soon overflow."""
    return select(ops.abs(widen(x)) < 1e18, x, clear_padding(x, mask))


def keep_rows(mask: Tensor | None, new: Tensor, old: Tensor) -> Tensor:
    """`new`, in `old`'s dtype, for the examples that `mask` has; `old` for the others."""
    new = ops.cast(new, dtype_of(old))
    if mask is None:
        return new
    return ops.where(ops.reshape(mask, (-1, *(1 for _ in old.shape[1:]))), new, old)
