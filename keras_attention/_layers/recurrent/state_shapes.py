"""Remembers the shapes of an attention's state, so that checking a state need not create one."""

import weakref
from typing import Any

from keras_attention._backend.tensors import Shape, dtype_of
from keras_attention._base.memory import PreparedMemory

Specs = list[tuple[Shape, str]]
# For each layer: the shape and dtype of its latest memory, and those of its state for that memory.
LATEST: weakref.WeakKeyDictionary[Any, tuple[Any, Specs]] = weakref.WeakKeyDictionary()


def state_specs(layer: Any, prepared: Any) -> Specs:
    prepared = PreparedMemory.read(prepared)
    kind = tuple(prepared.key.shape), layer.compute_dtype
    latest = LATEST.get(layer)
    if latest is None or latest[0] != kind:
        specs = [(tuple(x.shape), dtype_of(x)) for x in layer.get_initial_state(prepared)]
        latest = LATEST[layer] = kind, specs
    return latest[1]
