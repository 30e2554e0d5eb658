"""Follows each softmax's result through a run, to see whether it mixes values as attention does.

Only sizes are compared, so it does not matter how the product is written. In a group, which is one
head of one example,

    weights (queries, keys) · values (keys, width) = mix (queries, width)

A classifier's softmax mixes nothing, or only the rows of a table. The softmax of a router among
experts mixes different values for every token, so no two of its rows share a group.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_attention._backend.operations import MATRIX_PRODUCTS, PRODUCTS, SUMS
from keras_attention._backend.tensors import Tensor


class Softmax(NamedTuple):
    weights: Tensor
    axis: int  # of the keys
    source: Any  # whatever tells the caller where it ran

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weights, with the keys' axis swapped to the end."""
        return np.swapaxes(np.broadcast_to(0, self.weights.shape), self.axis, -1).shape


class Trace(NamedTuple):
    """A tensor that holds a softmax's weights, perhaps cast, reshaped, masked or dropped."""

    tensor: Tensor  # held so that its id is not reused
    softmax: Softmax
    values: Tensor | None = None  # if it has been multiplied by them, and is yet to be summed


class Follower:
    def __init__(self, found: Callable[[Softmax, int], None]) -> None:
        """`found` gets each softmax that mixes values, and how many of its rows share them."""
        self.found = found
        self.traces: dict[int, Trace] = {}

    def follow(self, softmax: Softmax) -> None:
        if len(softmax.weights.shape) >= 3 and size(softmax.weights):
            self.traces[id(softmax.weights)] = Trace(softmax.weights, softmax)

    def see(self, operation: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        for x in inputs:
            if id(x) in self.traces and len(outputs) == 1:
                others = [y for y in inputs if y is not x]
                self.advance(self.traces[id(x)], operation, next(iter(others), None), outputs[0])

    def advance(self, trace: Trace, operation: str, other: Tensor | None, result: Tensor) -> None:
        softmax = trace.softmax
        if trace.values is not None:
            if operation in SUMS:
                self.check(softmax, trace.values, result)
            return
        # Only weights that have heads pass through another matrix product, which mixes the heads.
        has_heads = len(softmax.shape) >= 4
        if operation in MATRIX_PRODUCTS and (self.check(softmax, other, result) or not has_heads):
            return
        if size(result) == size(softmax.weights):
            self.traces[id(result)] = Trace(result, softmax)
        elif operation in PRODUCTS and other is not None:
            self.traces[id(result)] = Trace(result, softmax, other)

    def check(self, softmax: Softmax, values: Tensor | None, mix: Tensor) -> bool:
        rows = 0 if values is None else rows_in_a_group(softmax.shape, values, mix)
        if rows:
            self.traces = {i: x for i, x in self.traces.items() if x.softmax is not softmax}
            self.found(softmax, rows)
        return bool(rows)


def rows_in_a_group(shape: tuple[int, ...], values: Tensor, mix: Tensor) -> int:
    """How many rows of the weights read the same values, or 0 if this is no attention."""
    rows, keys = math.prod(shape[:-1]), shape[-1]
    width, spare = divmod(size(mix), rows)
    if spare or not width or len(values.shape) < 3 or width not in tuple(values.shape):
        return 0
    groups, spare = divmod(size(values), keys * width)
    if spare or not groups or rows % groups:
        return 0
    return rows // groups if rows > groups or shape[-2] == 1 else 0


def size(x: Tensor) -> int:
    return math.prod(map(int, x.shape))
