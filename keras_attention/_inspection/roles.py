"""Learns which maps belong to a model's encoder, to its decoder and to its cross-attention.

If a translator's two sentences are equally long, the maps' shapes do not show that, and `view` must
know. So while the model runs, we follow which of its inputs each tensor is computed from.
"""

import contextlib
import weakref
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from keras import ops, tree

from keras_attention._backend.keras_private import WEIGHING_METHODS
from keras_attention._backend.operations import watching
from keras_attention._backend.tensors import Tensor
from keras_attention._hooks.patching import intercepting
from keras_attention._hooks.tap import Call

# "self" is self-attention in a model where no cross-attention shows which input is the source.
Role = Literal["encoder", "decoder", "cross", "self", "unknown"]
Inputs = frozenset[int]
Note = TypeVar("Note")
MEMORY_ARGUMENTS = ("key", "value", "memory", "prepared")


class Notes(Generic[Note]):
    """Attaches a note to an array or a tensor while it lives. Neither can be a dict's key."""

    def __init__(self, default: Note) -> None:
        self.default = default
        self.by_id: dict[int, tuple[Note, weakref.ref[Any]]] = {}

    def __getitem__(self, x: Any) -> Note:
        return self.by_id[id(x)][0] if id(x) in self.by_id else self.default

    def __setitem__(self, x: Any, note: Note) -> None:
        key = id(x)
        self.by_id[key] = note, weakref.ref(x, lambda _: self.by_id.pop(key, None))


ROLES = Notes[Role | None](None)  # None for an array that `attention_maps` did not make


class RoleFinder:
    def __init__(self, inputs: Any) -> None:
        """The model must run on `self.inputs`, since a NumPy array cannot be followed."""
        self.origins = Notes[Inputs](frozenset())
        self.calls: dict[str, tuple[Inputs, list[Inputs]]] = {}
        self.has_sides = sum(hasattr(x, "shape") for x in tree.flatten(inputs)) > 1
        self.inputs = tree.map_structure(followable, inputs) if self.has_sides else inputs
        for number, x in enumerate(filter(ops.is_tensor, tree.flatten(self.inputs))):
            self.origins[x] = frozenset([number])

    def following(self) -> contextlib.AbstractContextManager[None]:
        def operation(_: str, read: list[Tensor], made: list[Tensor]) -> None:
            if inputs := self.inputs_of(read):
                for x in made:
                    self.origins[x] = inputs

        return watching(operation, intercepting) if self.has_sides else contextlib.nullcontext()

    def inputs_of(self, tensors: Any) -> Inputs:
        return frozenset().union(*(self.origins[x] for x in tree.flatten(tensors)))

    def hear(self, key: str, call: Call) -> None:
        """Records which of the model's inputs a call's queries and memory are computed from.

        The first argument of every attention call is its queries, or is computed from them.
        """
        queries = self.inputs_of([*call.arguments.values()][:1])
        memory = [self.inputs_of(call.arguments.get(name)) for name in MEMORY_ARGUMENTS]
        if call.name not in WEIGHING_METHODS and not call.arguments.keys() & MEMORY_ARGUMENTS:
            memory = [queries]  # pooling and linear attention take one sequence
        if queries and any(memory):
            self.calls[key] = queries, memory

    def mark(self, maps: dict[str, np.ndarray]) -> None:
        """Stores each map's role in `ROLES`. The source is whatever cross-attention reads."""
        crossing = [memory for queries, memory in self.calls.values() if queries not in memory]
        source = frozenset().union(*(x for memory in crossing for x in memory))
        for key, weights in maps.items():
            ROLES[weights] = role(*self.calls[key], source) if key in self.calls else "unknown"


def role(queries: Inputs, memory: list[Inputs], source: Inputs) -> Role:
    if queries not in memory:
        return "unknown" if queries <= source else "cross"  # two inputs may each read the other
    if not source:
        return "self"
    return "encoder" if queries <= source else "decoder"


def followable(x: Any) -> Any:
    return ops.convert_to_tensor(x) if isinstance(x, np.ndarray) and x.dtype.kind in "biuf" else x
