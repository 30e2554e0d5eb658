"""Follows each softmax's result through a run, to see whether it mixes values as attention does.

Only sizes decide that, so it does not matter how the product is written. In a group, which is one
head of one example,

    weights (queries, keys) · values (keys, width) = mix (queries, width)

A classifier's softmax mixes nothing, or only the rows of a table. The softmax of a router among
experts mixes different values for every token, so no two of its rows share a group.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_attention._backend import operations
from keras_attention._backend.operations import MATRIX_PRODUCTS, PRODUCTS, SUMS, EagerOp
from keras_attention._backend.tensors import Tensor
from keras_attention._inspection.lineage import Lineage


class WeightsPath(NamedTuple):
    """What has become of a softmax's result so far."""

    site: Any  # whatever tells the caller where the softmax ran
    scores: Tensor  # the softmax's input, or a tensor made from it that has lost a sink's column
    axis: int  # of the keys
    weights: Tensor  # its result, perhaps since cast, transposed, reshaped, masked or rescaled
    moves: tuple[tuple[Sequence[int], list[int]], ...] = ()  # each step's input shape and order
    has_mixed_heads: bool = False  # if so, `weights` are the last that belong to one head each
    values: Tensor = None  # once the weights have been multiplied by them
    shared_axes: Sequence[int] = ()  # of `weights`, along which the values differ

    def restored(self, x: np.ndarray) -> np.ndarray:
        """Moves an array that is laid out as `weights` back to the layout of the scores."""
        for shape, order in reversed(self.moves):
            x = x.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
        return x

    def axes_with_the_same_values(self) -> list[int]:
        """Of the scores, without the batch and the keys. The queries' axis is one of them."""
        first_group = np.zeros(self.weights.shape, bool)
        index = [0 if x in self.shared_axes else slice(None) for x in range(first_group.ndim)]
        first_group[tuple(index)] = True
        group = np.asarray(self.restored(first_group).any(self.axis, keepdims=True))
        _, *axes = (x for x in range(group.ndim) if x != self.axis)
        return [x for x in axes if np.array_equal(group.any(x), group.all(x))]


class MixFinder:
    def __init__(self, found: Callable[[WeightsPath, Tensor], None], lineage: Lineage) -> None:
        """`found` gets the path of each softmax that mixes values, and the mix."""
        self.found, self.lineage = found, lineage
        # By the id of the tensor that a path has reached, which is held so that no other gets it.
        self.paths: dict[int, tuple[Tensor, WeightsPath]] = {}

    def follow(self, path: WeightsPath) -> None:
        if len(path.weights.shape) >= 3 and count(path.weights):
            self.paths[id(path.weights)] = path.weights, path

    def see(self, op: EagerOp) -> None:
        for operand, x in enumerate(op.inputs if len(op.outputs) == 1 else ()):
            if id(x) in self.paths and (path := self.after(op, operand, self.paths[id(x)][1])):
                self.paths[id(op.outputs[0])] = op.outputs[0], path

    def after(self, op: EagerOp, operand: int, path: WeightsPath) -> WeightsPath | None:
        """The path with one more operation, or None if it ends there."""
        (result,), is_same_size = op.outputs, count(op.outputs[0]) == count(path.weights)
        if path.values is not None:
            if op.name in SUMS:
                self.report(path, result)
            return None
        if op.name in MATRIX_PRODUCTS or (op.name in PRODUCTS and not is_same_size):
            if len(op.inputs) > 1:
                shared = () if path.has_mixed_heads else operations.shared_axes(op, operand)
                product = path._replace(values=op.inputs[not operand], shared_axes=shared)
                if op.name in PRODUCTS:
                    return product
                if self.report(product, result):
                    return None
            # Only weights that have heads pass through another matrix product, which mixes them.
            has_heads = is_same_size and len(path.scores.shape) >= 4
            return path._replace(has_mixed_heads=True) if has_heads else None
        if drops_a_sink(op, path):
            return WeightsPath(path.site, result, path.axis, result)
        if not is_same_size or path.has_mixed_heads:
            return path if is_same_size else None
        order = [*range(len(path.weights.shape))] if operand else operations.permutation(op)
        return path._replace(weights=result, moves=(*path.moves, (path.weights.shape, order)))

    def report(self, path: WeightsPath, mix: Tensor) -> bool:
        # Values have a batch axis, which a table lacks. But JAX drops that axis if its size is 1.
        is_table = len(path.values.shape) < 3 and not self.lineage.origin_of([path.values]).inputs
        if is_found := not is_table and is_attention(path, mix):
            self.paths = {i: x for i, x in self.paths.items() if x[1].site is not path.site}
            self.found(path, mix)
        return is_found


def drops_a_sink(op: EagerOp, path: WeightsPath) -> bool:
    """Whether `op` cuts one key from the softmax's result. A sink has a score, but no value."""
    shorter = [size - (axis == path.axis) for axis, size in enumerate(path.scores.shape)]
    is_cut = op.name.endswith(("slice", "getitem")) and [*op.outputs[0].shape] == shorter
    return is_cut and not path.has_mixed_heads and all(x == sorted(x) for _, x in path.moves)


def is_attention(path: WeightsPath, mix: Tensor) -> bool:
    """Whether the sizes fit, and several rows of the weights, or one query, share the values."""
    shape = np.swapaxes(np.broadcast_to(0, path.scores.shape), path.axis, -1).shape
    rows, keys, values = math.prod(shape[:-1]), shape[-1], path.values
    width, spare = divmod(count(mix), rows)
    if spare or not width or width not in tuple(values.shape):
        return False
    groups, spare = divmod(count(values), keys * width)
    return bool(groups and not spare and not rows % groups and (rows > groups or shape[-2] == 1))


def count(x: Tensor) -> int:
    return math.prod(map(int, x.shape))
