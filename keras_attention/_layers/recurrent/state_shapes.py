"""The shapes of an attention's state, for checking one that is given without making another."""

import weakref
from typing import Any

from keras_attention._backend.tensors import Shape, dtype_of
from keras_attention._base.memory import PreparedMemory

Specs = list[tuple[Shape, str]]
# For each layer: the last kind of memory that it met, and its state's shapes and dtypes there.
LATEST: weakref.WeakKeyDictionary[Any, tuple[Any, Specs]] = weakref.WeakKeyDictionary()


def state_specs(layer: Any, prepared: Any) -> Specs:
    prepared = PreparedMemory.read(prepared)
    kind = tuple(prepared.key.shape), layer.compute_dtype
    latest = LATEST.get(layer)
    if latest is None or latest[0] != kind:
        specs = [(tuple(x.shape), dtype_of(x)) for x in layer.get_initial_state(prepared)]
        latest = LATEST[layer] = kind, specs
    return latest[1]
