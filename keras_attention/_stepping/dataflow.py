"""Follows the targets through a model's operations, to find those that may mix positions.

A trial on random numbers misses a long lag, a rare token and inputs of another size. The operations
are the same for all inputs. So a call counts as position-wise only if each operation on its data is
a known one, keeps the positions in their places, and reads nothing that was made from them.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from keras_attention._backend import operation_kinds as kinds
from keras_attention._backend.operations import EagerOp
from keras_attention._backend.tensors import Tensor, is_floating
from keras_attention._stepping.wiring import Axis, axes_after, kind_of

# Forms that mix positions, but that a strategy can take. ALL is a mask of pairs that is the
# conjunction of others, and ANY is the negation of one.
PADDED, ALL, ANY = "padded", "all", "any"
KEEPING_PAIRS = kinds.COPIES | kinds.RESHAPES | kinds.SLICES | kinds.SPREADS


class Cause(NamedTuple):
    call: Any  # in whose own code the operation ran
    reason: str


class Label(NamedTuple):
    """What is known of a tensor that runs along the positions, or is made from one that does."""

    axis: Axis | None  # None once they are no longer in their places
    is_data: bool = True  # whether the targets reach it. Otherwise it is a table of positions
    causes: frozenset[Cause] = frozenset()  # the operations on its way that may mix positions
    lost_by: str = ""  # why it has no axis
    form: str = ""
    sides: frozenset[int] = frozenset()  # of a mask of pairs: the axes that have data, as -2 or -1


# For a tensor that a layer's own code has made from the positions alone, as with `arange`.
POSITIONS = Label(None, False, lost_by="reads a tensor that is made from the positions")


class Dataflow:
    """For one pass over `length` positions.

    `is_unique` says that no other axis has a multiple of that size. Only a model of a fixed length
    lacks that, and there the trial sees what is made from the positions, as it has them all.
    """

    def __init__(self, length: int, is_unique: bool) -> None:
        self.length, self.is_unique = length, is_unique
        self.call: Any = None  # whose own code is running. Nothing is followed while it is None
        self.escapes: set[Cause] = set()  # which may have mixed positions out of sight
        # By ids, which stay valid since the tensors are kept. None means alike at all positions.
        self._labels: dict[int, tuple[Tensor, Label | None]] = {}

    def __getitem__(self, x: Tensor) -> Label | None:
        if id(x) in self._labels:
            return self._labels[id(x)][1]
        return POSITIONS if self.is_unique and x is not None and self._long_axes(x) else None

    def __setitem__(self, x: Tensor, label: Label | None) -> None:
        self._labels[id(x)] = x, label

    def see(self, op: EagerOp) -> None:
        if (call := self.call) is not None:
            self.call = None
            try:
                self._follow(op, call)
            finally:
                self.call = call

    def leave(self, given: Iterable[Tensor], made: Iterable[Tensor], is_followed: bool) -> None:
        """Labels a call's results. Whichever way it is served, they are in their places again."""
        before = joined([self[x] for x in given])
        for x in (x for x in made if x is not None):
            label, axes = self[x], self._long_axes(x)
            if not is_followed and id(x) not in self._labels and before.is_data:
                label = before._replace(lost_by="reads what a layer made from several positions")
            if label is None or label.axis or label.form:
                continue
            if axes[:1] == [1] and not self.is_unique and is_floating(x):
                axes = [1]
            if len(axes) == 1 and x.shape[axes[0]] == self.length:
                label = label._replace(axis=Axis(axes[0]))
            elif label is POSITIONS and self._is_a_mask_of_pairs(x):
                label = label._replace(form=ALL)
            self[x] = label

    def _follow(self, op: EagerOp, call: Any) -> None:
        kind, labels = kind_of(op), [self[x] for x in op.inputs]
        merged, mixes = joined(labels), f"may mix positions, by the operation `{op.name}`"
        if not op.outputs:
            if kind in kinds.ESCAPES and merged.is_data:
                self.escapes.add(Cause(call, "reads a tensor's values in Python"))
        elif any(len(x.shape) > 1 and 0 in x.shape for x in op.outputs):
            # A slice that starts far back is empty here, and JAX makes that without its input.
            self.escapes.add(Cause(call, "takes a slice that is empty on a short sequence"))
        elif kind in kinds.OF_SHAPES or (not any(labels) and self._keeps_uniform(op)):
            for x in filter(self.__getitem__, op.outputs):
                self[x] = None
        elif all(label in (None, POSITIONS) for label in labels):
            for x in op.outputs:  # which may have been changed in place
                self._labels.pop(id(x), None)
        elif label := self._in_a_form(op, labels):
            self[op.outputs[0]] = merged._replace(lost_by=mixes, **label)
        elif kind in kinds.ELEMENTWISE | kinds.WITH_SETTINGS or not self._was_seen_inside(op):
            lost = [x.lost_by for x in labels if x and not x.axis]
            axes = {id(x): y.axis for x, y in zip(op.inputs, labels, strict=True) if y and y.axis}
            found = None if lost else axes_after(op, axes, self.length)
            if found is None:
                reason = (*lost, mixes)[0]
                merged = merged._replace(
                    causes=merged.causes | {Cause(call, reason)}, lost_by=reason
                )
            for i, x in enumerate(op.outputs):
                self[x] = merged._replace(axis=found[i] if found else None)

    def _keeps_uniform(self, op: EagerOp) -> bool:
        kind, is_long = kind_of(op), any(map(self._long_axes, op.inputs))
        moves = kind in KEEPING_PAIRS | kinds.PRODUCTS or kind == "transpose"
        return kind in kinds.SPREADS | kinds.ELEMENTWISE or (is_long and moves)

    def _was_seen_inside(self, op: EagerOp) -> bool:
        """JAX tells of a function with a custom gradient after the operations in it."""
        return all(id(x) in self._labels and self[x] for x in op.outputs) and not any(
            x is y for x in op.inputs for y in op.outputs
        )

    def _in_a_form(self, op: EagerOp, labels: list[Label | None]) -> dict[str, Any] | None:
        """The `form` and the `sides` of the result, if it is padded or a mask of pairs."""
        kind, result = kind_of(op), op.outputs[0]
        (x, label), *others = operands = [
            (x, label) for x, label in zip(op.inputs, labels, strict=True) if label
        ]
        is_longer = label.axis == Axis(1) and tuple(result.shape[1:2]) > (self.length,)
        if kind in kinds.PADS and is_longer and not others:
            return {"form": PADDED}
        if label.form and not others:
            if kind in kinds.COPIES or (label.form != PADDED and kind in KEEPING_PAIRS):
                is_whole = tuple(x.shape[-2:]) == tuple(result.shape[-2:])
                return {"form": label.form, "sides": label.sides} if is_whole else None
            flipped = {ALL: ANY, ANY: ALL}.get(label.form) if kind in kinds.NOTS else None
            return {"form": flipped, "sides": label.sides} if flipped else None
        form = ALL if kind in kinds.ANDS else ANY if kind in kinds.ORS else None
        if not (form and others):
            # Comparing grids of positions, as in `rows >= columns`, also gives a mask of pairs.
            are_grids = all(y.form == ALL and not y.is_data for _, y in operands)
            is_a_mask = kind in kinds.ELEMENTWISE and self._is_a_mask_of_pairs(result)
            return {"form": ALL} if are_grids and is_a_mask else None
        sides = {y.axis.number - len(x.shape) for x, y in operands if y.axis and y.is_data}
        fits = all(y.axis or y.form == form or y is POSITIONS for _, y in operands)
        is_one_side = len(sides) == 1 and all(y.axis for _, y in operands)
        if not (fits and self._is_a_mask_of_pairs(result)) or is_one_side or sides - {-1, -2}:
            return None
        return {"form": form, "sides": frozenset(sides).union(*(y.sides for _, y in operands))}

    def _is_a_mask_of_pairs(self, x: Tensor) -> bool:
        is_square = tuple(x.shape[-2:]) == (self.length, self.length)
        return is_square and (self.is_unique or not is_floating(x))

    def _long_axes(self, x: Tensor) -> list[int]:
        return [i for i, size in enumerate(x.shape) if size and size % self.length == 0]


def joined(labels: list[Label | None]) -> Label:
    """What a tensor inherits from all of these. It has no axis yet."""
    known = [*filter(None, labels)]
    causes = frozenset[Cause]().union(*(x.causes for x in known))
    return Label(None, any(x.is_data for x in known), causes)
