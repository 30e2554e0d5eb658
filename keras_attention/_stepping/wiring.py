"""Whether one operation leaves each position in its place, and which axis they then run along."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_attention._backend import operation_kinds as kinds
from keras_attention._backend.operations import EagerOp
from keras_attention._backend.tensors import Tensor, dtype_of, to_numpy


class Axis(NamedTuple):
    """Where the positions run in a tensor. They may share the axis, as with the batch."""

    number: int
    stride: int = 1  # how many entries in a row belong to one position

    def positions(self, x: Tensor, length: int) -> np.ndarray:
        """Each entry's position, in a shape that broadcasts to that of x."""
        along = np.arange(x.shape[self.number]) // self.stride % length
        return along.reshape(-1, *(1 for _ in x.shape[self.number + 1 :]))


def kind_of(op: EagerOp) -> str:
    return op.name.replace("_", "")


def axes_after(op: EagerOp, axes: Mapping[int, Axis], length: int) -> list[Axis] | None:
    """The axis of each output, or None if it may mix positions. `axes` is by the inputs' ids."""
    (x, axis), *others = [(x, axes[id(x)]) for x in op.inputs if id(x) in axes]
    kind, result = kind_of(op), op.outputs[0]
    if kind in kinds.ELEMENTWISE:
        from_the_end = {(y.number - len(x.shape), y.stride) for x, y in [(x, axis), *others]}
        (number, stride), *further = from_the_end
        # `where` with one operand lists indices, and so has another shape.
        if further or tuple(result.shape[number:][:1]) != (x.shape[number],):
            return None
        return [Axis(number + len(result.shape), stride)] * len(op.outputs)
    if kind not in kinds.WITH_SETTINGS:
        return None
    is_product = kind in kinds.PRODUCTS and axis.number < len(x.shape) - 1 and not others
    keeps_shape = tuple(x.shape[: axis.number + 1]) == tuple(result.shape[: axis.number + 1])
    if keeps_shape and (is_product or kind in kinds.RESHAPES):
        return [axis]  # which spares the test its largest operations
    try:
        changes = [*changes_by_one_position(op, axes, length)]
    except Exception:  # of any kind, as when an index of 1 is out of range
        return None

    def axis_of(i: int, y: Tensor) -> Axis | None:
        for candidate in sorted(candidates(y, length), key=lambda other: other != axis):
            if not any(
                (own[i] & (candidate.positions(y, length) != at)).any() for at, own in changes
            ):
                return candidate
        return None

    results = [*filter(None, (axis_of(*pair) for pair in enumerate(op.outputs)))]
    return results if len(results) == len(op.outputs) else None


def candidates(x: Tensor, length: int) -> Iterator[Axis]:
    for number, size in enumerate(x.shape):
        share = 0 if size % length else size // length
        yield from (Axis(number, n) for n in range(1, share + 1) if share % n == 0)


def changes_by_one_position(
    op: EagerOp, axes: Mapping[int, Axis], length: int
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """A position, and the entries of each output that change when only its inputs do.

    The inputs are zeros and ones, so the answer does not depend on what the model was given.
    """

    def outputs(usual: bool, marked: int) -> list[np.ndarray]:
        def replace(x: Tensor) -> Tensor:
            if id(x) not in axes:
                return x
            marks = (axes[id(x)].positions(x, length) == marked) != usual
            return ops.cast(np.broadcast_to(marks, tuple(x.shape)).copy(), dtype_of(x))

        return [np.nan_to_num(to_numpy(y)) for y in op.rerun(replace)]

    for usual in (False, True):
        unmarked = outputs(usual, -1)
        for at in (0, length - 1):
            yield at, [a != b for a, b in zip(unmarked, outputs(usual, at), strict=True)]
