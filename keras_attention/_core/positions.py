"""Positions of queries and keys, and rotary embedding (Su et al., 2021)."""

import numpy as np
from keras import ops

from keras_attention._core.tensors import Tensor, dtype_of, widen


def positions(length: Tensor, offset: Tensor | None = None) -> Tensor:
    """(batch or 1, 1, length, 1): `length` positions, from each row's `offset`."""
    steps = ops.reshape(ops.arange(length, dtype="int32"), (1, 1, -1, 1))
    return steps if offset is None else steps + ops.reshape(offset, (-1, 1, 1, 1))


def rotate(x: Tensor, offset: Tensor | None, base: float) -> Tensor:
    """Turns features i and i + d/2 of (batch, heads, length, d) by position / base^(2i/d)."""
    wide = widen(x)
    dtype, half = dtype_of(wide), x.shape[-1] // 2
    frequencies = ops.convert_to_tensor(base ** (-np.arange(half) / half), dtype)
    angles = ops.cast(positions(ops.shape(x)[2], offset), dtype) * frequencies
    cos, sin = ops.cos(angles), ops.sin(angles)
    first, second = ops.split(wide, 2, axis=-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return ops.cast(ops.concatenate(turned, axis=-1), dtype_of(x))
