"""Folds inputs of any rank into sequences, and unfolds the results.

The attention axes are flattened into one length axis, row by row. The other axes join the batch.
"""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from keras import ops

from keras_attention._arguments import inputs
from keras_attention._arguments.checks import refuse, refuse_shape
from keras_attention._arguments.segments import is_pair
from keras_attention._backend.keras_private import get_keras_mask, set_keras_mask
from keras_attention._backend.portable import known
from keras_attention._backend.tensors import (
    Shape,
    Tensor,
    as_tensor,
    broadcasts_to,
    same_shape,
    sizes_differ,
    static_shape,
)

Axes = tuple[int, ...]


def is_grid(shape: Shape) -> bool:
    return len(shape) > 3


def as_sequence(shape: Shape) -> Shape:
    return (shape[0], None, shape[-1]) if is_grid(shape) else shape


def check_axes(axes: Any) -> Axes | None:
    if axes is None:
        return None
    given = list(axes) if isinstance(axes, Sequence) else [axes]
    if not given or not all(isinstance(x, Integral) and not isinstance(x, bool) for x in given):
        refuse("attention_axes", "be an integer, several of them, or None", axes)
    return tuple(map(int, given))


def split_axes(axes: Axes | None, rank: int) -> tuple[Axes, Axes]:
    """Returns the axes that are not attended over, the batch first, and then those that are."""
    between = range(1, rank - 1)
    along = tuple(between if axes is None else (x + rank if x < 0 else x for x in axes))
    if len({*along} & {*between}) != len(along):
        rule = f"name different axes between the batch and the width, of inputs of rank {rank}"
        refuse("attention_axes", rule, axes)
    return (0, *(x for x in between if x not in along)), along


def check_grids(axes: Axes | None, query: Shape, value: Shape, key: Shape) -> None:
    if max(len(query), len(value)) > 3 and len(query) != len(value):
        rule = f"have the rank of `value`, {value}; flatten a grid with `keras.layers.Reshape`"
        refuse_shape("query", rule, query)
    inputs.check_sequence("value", as_sequence(value))
    inputs.check_keys_match(value, key)
    apart, along = split_axes(axes, len(value))
    if any(sizes_differ(query[axis], value[axis]) for axis in apart[1:]):
        rule = f"match `value`, {value}, on every axis but the `attention_axes`, {along}"
        refuse_shape("query", rule, query)


def check_grid_positions(
    axes: Axes | None, sections: Axes | None, positions: Any, query: Shape, value: Shape
) -> None:
    """Checks a grid's `positions`. If they are None, checks `sections` against the grid's axes."""
    if not same_shape(query[1:-1], value[1:-1]):
        rule = f"have the grid of `query`, {query}, because both use the same `positions`"
        refuse_shape("value", rule, value)
    _, along = split_axes(axes, len(query))
    if positions is None:
        if sections and len(sections) != len(along):
            rule = f"have one entry for each of the attention axes, {along}. Or pass `positions`"
            refuse("sections", rule, sections)
        return
    shape = static_shape(positions)
    if len(shape) > len(query) or not same_shape(shape[1 : len(query) - 1], query[1:-1]):
        rule = (
            f"have the shape of `query`, {query}, without its width. They may have one more axis, "
            "for each position's coordinates"
        )
        refuse_shape("positions", rule, shape)


def grid_weights_shape(axes: Axes | None, heads: int, query: Shape, value: Shape) -> Shape:
    """Keras's layout: the axes not attended over, the heads, the query axes and the key axes."""
    apart, along = split_axes(axes, len(query))
    leading = (inputs.output_batch(query, value), *(query[axis] for axis in apart[1:]))
    return (*leading, heads, *(shape[axis] for shape in (query, value) for axis in along))


class Folding:
    def __init__(self, axes: Axes | None, heads: int, query: Tensor, value: Tensor) -> None:
        self.apart, self.along = split_axes(axes, len(query.shape))
        self.shape = grid_weights_shape(axes, heads, ops.shape(query), ops.shape(value))
        first, count = len(self.apart), len(self.along)
        # The sizes that become the batch, the heads, the queries and the keys.
        self.groups: list[Any] = [
            self.shape[:first],
            (heads,),
            self.shape[first + 1 : -count],
            self.shape[-count:],
        ]

    def fold(self, given: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, for sequences."""
        folded, twins = dict(given), dict[int, Tensor]()
        for name in ("query", "value", "key", "query_mask", "value_mask", "key_mask", "positions"):
            x = given.get(name)
            folded[name] = twins[id(x)] = twins[id(x)] if id(x) in twins else self.sequence(x)
        for name in ("attention_mask", "attention_bias"):
            folded[name] = self.pairwise(name, given.get(name))
        ids: Any = given.get("segment_ids")
        folded["segment_ids"] = (
            tuple(map(self.sequence, ids)) if is_pair(ids) else self.sequence(ids)
        )
        offset = given.get("query_offset")
        if offset is not None and static_shape(offset):
            rows = ops.broadcast_to(offset, self.shape[:1])
            folded["query_offset"] = ops.repeat(rows, math.prod(self.groups[0][1:]))
        return folded

    def coordinates(self) -> Tensor:
        """(1, length, axes): where each folded query lies along each attention axis."""
        sizes = self.groups[2]
        place = ops.arange(math.prod(sizes), dtype="int32")
        each = [place // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes)]
        return ops.expand_dims(ops.stack(each, axis=1), 0)

    def sequence(self, x: Any) -> Tensor | None:
        if x is None:
            return None
        x, order = inputs.for_each_example(as_tensor(x), self.shape[0]), (*self.apart, *self.along)
        if len(x.shape) < len(order):
            refuse_shape("segment_ids", "have one id for each position of the grid", x.shape)
        sizes = ops.shape(x)
        x = ops.transpose(x, (*order, *range(len(order), len(sizes))))
        batch, length = (math.prod(sizes[a] for a in axes) for axes in (self.apart, self.along))
        return ops.reshape(x, (batch, length, *sizes[len(order) :]))

    def pairwise(self, name: str, x: Any) -> Tensor | None:
        """Folds a mask or bias. As in Keras, a mask may lack the heads axis and axes before it."""
        if x is None:
            return None
        x = as_tensor(x)
        given, full = tuple(x.shape), known(self.shape)
        pairs = 2 * len(self.along)
        while name == "attention_mask" and pairs < len(x.shape) < len(full):
            x = ops.expand_dims(x, -pairs - 1)
        if len(x.shape) != len(full) or not broadcasts_to(tuple(x.shape), full):
            refuse_shape(name, f"have the weights' shape, {full}, where any axis may be 1", given)
        sizes, groups = iter(x.shape), []
        for group in self.groups:  # a group of all 1s is not broadcast, to save memory
            own = [next(sizes) for _ in group]
            groups.append(own if all(n == 1 for n in own) else group)
        x = ops.broadcast_to(x, [n for group in groups for n in group])
        return ops.reshape(x, [math.prod(group) for group in groups])

    def unfold(self, result: Any) -> Any:
        output, *weights = result if isinstance(result, tuple) else (result,)
        order, mask = (*self.apart, *self.along), get_keras_mask(output)

        def as_grid(x: Tensor) -> Tensor:
            x = ops.reshape(x, (*self.groups[0], *self.groups[2], *x.shape[2:]))
            return ops.transpose(x, (*np.argsort(order).tolist(), *range(len(order), len(x.shape))))

        output = as_grid(output)
        set_keras_mask(output, None if mask is None else as_grid(mask))
        return (output, ops.reshape(weights[0], self.shape)) if weights else output
