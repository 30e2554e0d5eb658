"""The mask rules: which query may read which key.

Every tensor here broadcasts against (batch, heads, queries, keys). The same rules serve a whole
matrix and one tile of it, since positions are arguments.
"""

import math
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_attention._core.positions import LAST_POSITION
from keras_attention._core.tensors import Tensor, constant, dtype_of


class Band(NamedTuple):
    """How far before and after its own position a query may read. None is no limit."""

    before: int | None = None
    after: int | None = None

    @classmethod
    def of(cls, causal: bool, sliding_window: int | None) -> "Band":
        reach = None if sliding_window is None else min(sliding_window - 1, LAST_POSITION)
        return cls(before=reach, after=0 if causal else reach)

    def limits(self, position: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The first and the last key that a query at `position` may read. Neither overflows."""
        before, after = self
        return (
            None if before is None else ops.maximum(position, before) - before,
            None if after is None else ops.minimum(position, LAST_POSITION - after) + after,
        )


class Masks(NamedTuple):
    """All that decides where a query looks, apart from its scores."""

    query: Tensor | None = None  # (batch, 1, queries, 1)
    key: Tensor | None = None  # (batch, 1, 1, keys)
    pairs: Tensor | None = None  # `attention_mask`
    bias: Tensor | None = None  # `attention_bias`, where -inf hides a key
    query_positions: Tensor | None = None  # (batch or 1, 1, queries, 1), if there is a band
    key_positions: Tensor | None = None  # (1, 1, 1, keys), likewise


def all_of(*masks: Tensor | None) -> Tensor | None:
    """ANDs the masks that are there. None hides nothing."""
    result = None
    for mask in masks:
        if mask is not None:
            result = mask if result is None else ops.logical_and(result, mask)
    return result


def readable(masks: Masks, band: Band) -> Tensor | None:
    """True where a query may read a key, or None if it may everywhere."""
    first, last = band.limits(masks.query_positions)
    bias = masks.bias
    return all_of(
        None if first is None else masks.key_positions >= first,
        None if last is None else masks.key_positions <= last,
        masks.key,
        masks.query,
        masks.pairs,
        None if bias is None else ops.logical_not(is_minus_infinity(bias)),
    )


def is_minus_infinity(x: Tensor) -> Tensor:
    # Not by comparing with -inf, which LiteRT's converter turns into the lowest finite number.
    return ops.less(x, constant(float(np.finfo(dtype_of(x)).min), x))


def clear_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """Zeroes the padded vectors of x. It selects, because NaN times zero is NaN."""
    if mask is None:
        return x
    return select(ops.expand_dims(mask, -1), x, constant(0.0, x))


def select(mask: Tensor, x: Tensor, other: Tensor) -> Tensor:
    """`ops.where`, for sides that may hold NaN or infinity.

    tf2onnx rewrites a selection as products, which spread NaN, unless it tests for infinity.
    """
    return ops.where(ops.isinf(ops.where(mask, math.inf, 0.0)), x, other)


def per_key(mask: Tensor | None) -> Tensor | None:
    """(batch, keys) to (batch, 1, 1, keys). Not by indexing, which LiteRT lacks for booleans."""
    return None if mask is None else ops.expand_dims(ops.expand_dims(mask, 1), 1)


def per_query(mask: Tensor | None) -> Tensor | None:
    """(batch, queries) to (batch, 1, queries, 1)."""
    return None if mask is None else ops.expand_dims(ops.expand_dims(mask, 1), 3)
