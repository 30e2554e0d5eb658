"""Positions of queries and keys, and rotary embedding (Su et al., 2021)."""

import operator

import numpy as np
from keras import ops

from keras_attention._backend.devices import on_accelerator, wrapping
from keras_attention._backend.modes import is_traced
from keras_attention._backend.tensors import Tensor, constant, dtype_of, widen

LAST_POSITION = 2**31 - 1  # they are int32


def positions(length: Tensor, offset: Tensor | None = None) -> Tensor:
    """(batch or 1, 1, length, 1): `length` positions, from each row's `offset`."""
    if isinstance(length, int) and not is_traced():  # where one operation is quicker than several
        steps = ops.convert_to_tensor(np.arange(length, dtype="int32").reshape(1, 1, -1, 1))
    else:
        steps = ops.reshape(ops.arange(length, dtype="int32"), (1, 1, -1, 1))
    if offset is None:
        return steps
    return steps + ops.reshape(ops.cast(offset, "int32"), (-1, 1, 1, 1))


def angles_at(positions: Tensor, frequencies: np.ndarray, dtype: str) -> Tensor:
    """positions · frequencies, less whole turns, as exact at the last position as at the first.

    In float32 the product itself is off by 0.03 at a million. So a frequency is counted in ticks of
    2⁻³² turns, whose int32 product wraps exactly at each turn, plus a remainder of under a tick.
    """
    tick = 2 * np.pi / 2**32
    ticks = np.round(frequencies / tick)
    counts = ops.convert_to_tensor(ticks.astype("int64").astype("int32"))
    # A GPU multiplies int32 only as unsigned, which the converters lack.
    is_on_gpu = on_accelerator(positions)
    whole = wrapping(operator.mul, positions, counts) if is_on_gpu else positions * counts
    remainder = ops.convert_to_tensor(frequencies - ticks * tick, dtype)
    whole, positions = ops.cast(whole, dtype), ops.cast(positions, dtype)
    return whole * ops.convert_to_tensor(tick, dtype) + positions * remainder


def rotate(
    x: Tensor, positions: Tensor, frequencies: np.ndarray, interleaved: bool, gain: float
) -> Tensor:
    """Turns a pair of the first features of (batch, heads, length, width) for each frequency."""
    wide, pairs = widen(x), len(frequencies)
    angles = angles_at(positions, frequencies, dtype_of(wide))
    cos, sin = (f(angles) * constant(gain, angles) for f in (ops.cos, ops.sin))
    if interleaved:
        first, second = wide[..., 0 : 2 * pairs : 2], wide[..., 1 : 2 * pairs : 2]
    elif 2 * pairs < x.shape[-1]:
        first, second = wide[..., :pairs], wide[..., pairs : 2 * pairs]
    else:
        first, second = ops.split(wide, 2, axis=-1)  # whose gradient is cheaper
    parts = [first * cos - second * sin, second * cos + first * sin]
    if interleaved:
        parts = [ops.reshape(ops.stack(parts, axis=-1), (*ops.shape(x)[:-1], 2 * pairs))]
    rest = [wide[..., 2 * pairs :]] if 2 * pairs < x.shape[-1] else []
    return ops.cast(ops.concatenate([*parts, *rest], axis=-1), dtype_of(x))
