"""Learns which sequence each map's queries and keys belong to, and which maps it builds on.

A map's shape does not show that, and `view` and `rollout` must know. So while the model runs, we
follow which of its inputs, and which attention calls, each tensor is computed from.
"""

import weakref
from collections.abc import Iterable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from keras import ops, tree

from keras_attention._backend.operations import MATRIX_PRODUCTS, SUMS, EagerOp
from keras_attention._backend.tensors import Tensor

InputNumbers = frozenset[int]  # some of the model's inputs, by number
Note = TypeVar("Note")


class Notes(Generic[Note]):
    """Attaches a note to an array or a tensor while it lives. Neither can be a dict's key."""

    def __init__(self) -> None:
        self.by_id: dict[int, tuple[Note, weakref.ref[Any]]] = {}

    def get(self, x: Any) -> Note | None:
        return self.by_id[id(x)][0] if id(x) in self.by_id else None

    def __setitem__(self, x: Any, note: Note) -> None:
        key = id(x)
        self.by_id[key] = note, weakref.ref(x, lambda _: self.by_id.pop(key, None))


class Origin(NamedTuple):
    """What a tensor is computed from."""

    inputs: InputNumbers = frozenset()
    maps: frozenset[str] = frozenset()
    # The inputs that met in the last product or sum, unless both operands had the same ones. For
    # scores, these are the queries' and the keys' inputs, without those of a mask that came later.
    compared: InputNumbers = frozenset()


class Flow(NamedTuple):
    """The tensors that enter and leave one attention call."""

    query: Tensor
    memory: list[Tensor]  # the values come last. It is empty if the call has only one sequence.
    output: Tensor
    is_scores: bool = False  # whether `query` holds the scores, as the queries cannot be seen
    has_queries: bool = True  # pooling has no axis of queries, and neither has one decoder step


class MapInfo(NamedTuple):
    name: str
    queries: InputNumbers
    keys: InputNumbers
    follows: frozenset[str]  # the maps that the queries are computed from
    has_queries: bool
    pools_a_grid: bool
    is_folded: bool = False  # whether the batch axis holds more than examples, such as windows
    # What the keys and the queries are: "source", "target", "only" in a model of one sequence, or
    # "neither", as for learned latents. None if the model's sequences are not told apart so simply.
    sentences: tuple[str, str] | None = None


MAP_INFO = Notes[MapInfo]()  # for the arrays that `attention_maps` has returned


class Lineage:
    def __init__(self, inputs: Any) -> None:
        """The model must run on `self.inputs`, since a NumPy array cannot be followed."""
        self.origins, self.inputs = Notes[Origin](), tree.map_structure(followable, inputs)
        self.calls: dict[str, MapInfo] = {}
        for number, x in enumerate(filter(ops.is_tensor, tree.flatten(self.inputs))):
            self.origins[x] = Origin(frozenset([number]))

    def origin_of(self, tensors: Iterable[Any]) -> Origin:
        origins = filter(None, map(self.origins.get, tensors))
        return Origin(*(frozenset().union(*field) for field in zip(*origins, strict=True)))

    def see(self, op: EagerOp) -> None:
        origin = self.origin_of(op.inputs)
        if op.name in MATRIX_PRODUCTS or op.name in SUMS:
            is_alike = [self.origin_of([x]).inputs for x in op.inputs] == [origin.inputs] * 2
            origin = origin._replace(compared=frozenset() if is_alike else origin.inputs)
        for x in op.outputs if any(origin) and op.name != "shape" else ():
            self.origins[x] = origin

    def record(self, name: str, flow: Flow) -> None:
        origin = self.origin_of([flow.query])
        memory = [self.origin_of(tree.flatten(x)).inputs for x in flow.memory]
        keys = queries = origin.compared.union(*memory) if flow.is_scores else origin.inputs
        if memory and queries not in memory:
            # A recurrent decoder's queries hold the source too, through the initial state.
            keys, queries = memory[-1], queries - memory[-1] or queries
        pools_a_grid = not flow.has_queries and len(flow.query.shape) > 3
        self.calls[name] = MapInfo(name, queries, keys, origin.maps, flow.has_queries, pools_a_grid)
        # The output continues the queries' sequence, whatever they have read.
        self.origins[flow.output] = Origin(queries, origin.maps | {name})

    def annotate(self, maps: dict[str, np.ndarray]) -> None:
        """Stores what is known of each map in `MAP_INFO`."""
        crossing = [x for x in self.calls.values() if x.queries and x.keys and x.queries != x.keys]
        sequences = [x.keys for x in crossing or self.calls.values() if x.keys]
        source = frozenset.intersection(*sequences) if sequences else frozenset[int]()
        is_clear = source and not any(x.queries & source for x in crossing)

        def sentence(inputs: InputNumbers) -> str:
            if not inputs or not crossing:
                return "only" if inputs else "neither"
            return "source" if inputs & source and inputs <= sequences[0] else "target"

        batches = [x.shape[0] for x in tree.flatten(self.inputs) if len(getattr(x, "shape", ()))]
        for name, weights in maps.items():
            info, is_folded = self.calls[name], len(weights) > max(batches, default=len(weights))
            sentences = sentence(info.keys), sentence(info.queries)
            is_known = is_clear and not is_folded
            MAP_INFO[weights] = info._replace(
                is_folded=is_folded, sentences=sentences if is_known else None
            )


def followable(x: Any) -> Any:
    return ops.convert_to_tensor(x) if isinstance(x, np.ndarray) and x.dtype.kind in "biuf" else x
