"""What the axes of a tensor inside a model mean, and whether the tokens reach it."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_attention._backend.keras_private import get_keras_mask, set_keras_mask
from keras_attention._backend.modes import is_ragged
from keras_attention._backend.portable import pick, places
from keras_attention._backend.tensors import Nest, Tensor, is_floating, to_floats, to_numpy

Flat = list[Tensor | None]  # for each leaf of a nest: its tensor and its mask, or None
ROUNDING = 1e-6  # between two runs on inputs of one shape


def flatten(nest: Nest) -> Flat:
    flat: Flat = []
    for x in tree.flatten(nest):
        is_tensor = ops.is_tensor(x) and not isinstance(x, keras.Variable)
        flat += (x, get_keras_mask(x)) if is_tensor else (None, None)
    return flat


def refill(nest: Nest, flat: Flat) -> Nest:
    """`nest`, with the tensors and masks of `flat`."""
    leaves = []
    for leaf, x, mask in zip(tree.flatten(nest), flat[::2], flat[1::2], strict=True):
        if x is not None:
            set_keras_mask(x, mask)
        leaves.append(leaf if x is None else x)
    return tree.pack_sequence_as(nest, leaves)


def values(x: Tensor) -> np.ndarray:
    x = x.to_tensor() if is_ragged(x) else x
    return to_floats(x) if is_floating(x) else to_numpy(x)


def close(found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Relative to the largest number. `found` may broadcast to `expected`."""
    sizes = zip(reversed(found.shape), reversed(expected.shape), strict=False)
    if found.ndim > expected.ndim or any(size not in (1, other) for size, other in sizes):
        return False
    if expected.dtype.kind != "f":
        return bool(np.all(found == expected))
    size = np.abs(expected[np.abs(expected) < 1e4]).max(initial=0)  # not of a mask's -1e9
    return np.allclose(found, expected, rtol=tolerance, atol=tolerance * size, equal_nan=True)


class Lengths(NamedTuple):
    """Of the three trials: two long rows; the start of the first; that start, ending otherwise."""

    long: int
    short: int
    alike: int  # how many tokens the last two share


class Role(NamedTuple):
    batched: bool
    time: tuple[int, ...]  # the axes that run along the tokens
    varies: bool  # with the tokens
    causal: bool  # no later token, and no length, changes its earlier positions

    @classmethod
    def of(cls, trials: list[Any], lengths: Lengths, tolerance: float, reached: bool) -> Any:
        """`reached` says that it was computed from the tokens, even if no trial shows it."""
        if any(x is None for x in trials):
            return None
        long, short, other = map(values, trials)
        if long.ndim != short.ndim or short.shape != other.shape:
            return cls(False, (), varies=True, causal=False)
        sizes = list(zip(long.shape, short.shape, strict=True))
        batched = sizes[:1] == [(2, 1)]
        varies = reached or not close(other, short, ROUNDING)
        varies |= batched and not close(long[1:], long[:1], tolerance)
        time = tuple(i for i in range(batched, long.ndim) if sizes[i] == lengths[:2])
        if lengths.long == lengths.short:  # then only the usual layout can be told from chance
            time = (1,) if 1 in time and batched and varies else ()
        if any(a != b for i, (a, b) in enumerate(sizes) if i >= batched and i not in time):
            return cls(batched, (), varies=True, causal=False)

        start = cls(batched, time, varies, True).start
        causal = close(start(other, lengths.alike), start(short, lengths.alike), ROUNDING)
        return cls(
            batched, time, varies, causal and close(start(long, lengths.short), short, tolerance)
        )

    def start(self, x: np.ndarray, length: int) -> np.ndarray:
        """The first positions of the first row."""
        x = x[:1] if self.batched else x
        return x[tuple(slice(length if i in self.time else None) for i in range(x.ndim))]

    def _lacks_rows(self, x: Tensor) -> bool:
        return bool(self.time) and not self.batched and (0 in self.time or x.shape[0] != 1)

    def pick(self, x: Tensor, at: Tensor) -> Tensor:
        """Each row's own positions, (batch, steps). A table with no batch axis gains one."""
        x = ops.expand_dims(x, 0) if (shift := self._lacks_rows(x)) else x
        for axis in self.time:
            x = pick(x, at, axis + shift)
        return x

    def pick_values(self, x: np.ndarray, at: np.ndarray) -> np.ndarray:
        """`pick` in NumPy, which makes a trial a good deal quicker."""
        x = x[None] if (shift := self._lacks_rows(x)) else x
        for axis in self.time:
            rows = np.broadcast_to(x, (len(at), *x.shape[1:]))
            x = np.stack([y.take(i, axis + shift - 1) for y, i in zip(rows, at, strict=True)])
        return x


def picked(roles: list[Any], flat: Flat, at: Tensor) -> Flat:
    pairs = zip(roles, flat, strict=True)
    return [x if role is None or x is None else role.pick(x, at) for role, x in pairs]


def agree_at(found: Flat, whole: Flat, roles: list[Any], at: np.ndarray, tolerance: float) -> bool:
    """Whether a step's tensors are those of a whole pass at the positions `at`."""
    return all(
        close(values(x), role.pick_values(values(expected), at), tolerance)
        for x, expected, role in zip(found, whole, roles, strict=False)
        if x is not None and expected is not None and role is not None and role.causal
    )


def put(buffer: Tensor, new: Tensor, axis: int, at: Tensor) -> Tensor:
    """`buffer`, with `new` at each row's own run of positions along an axis."""
    offsets, steps = places(ops.shape(buffer)[axis]) - at[:, :1], ops.shape(at)[1]
    if at.shape[1] != 1:
        new = pick(new, ops.clip(offsets, 0, steps - 1), axis)
    others = [i for i in range(1, len(buffer.shape)) if i != axis]
    for i in others:
        offsets = ops.expand_dims(offsets, i)
    here = ops.logical_and(offsets >= 0, offsets < steps)
    return ops.where(here, ops.cast(new, buffer.dtype), buffer)
