"""Follows references between objects, to decide what to copy and to find links to the original."""

import dis
import gc
import io
import logging
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from keras_attention._backend.modes import tf

LIBRARIES = {"keras", "keras_attention", "keras_hub", "tensorflow", "jax", "torch", "numpy"}
LIBRARIES |= sys.stdlib_module_names
STATE = (keras.Operation, keras.Variable, keras.metrics.Metric)
WEAK: tuple[type, ...] = (weakref.ref, *weakref.ProxyTypes)
# These lead on to the whole process, or to a graph that was traced earlier.
NOT_FOLLOWED = (
    *(type, types.ModuleType, types.FrameType, logging.Logger, io.IOBase, threading.Thread),
    keras.KerasTensor,
)


def package_of(x: Any) -> str:
    """The top-level package in which a class or a function is defined."""
    return str(getattr(x, "__module__", "")).partition(".")[0]


def is_from_tensorflow(x: Any) -> bool:
    return package_of(type(x)) == "tensorflow"


def is_backend_variable(x: Any) -> bool:
    if package_of(type(x)) == "torch":
        return type(x).__name__ == "Parameter"
    return is_from_tensorflow(x) and isinstance(x, tf.Variable)


def is_tf_function(x: Any) -> bool:
    """Whether `x` is a `tf.function`, one of its traces, or a function of a loaded SavedModel."""
    return is_from_tensorflow(x) and isinstance(x, tf.types.experimental.Callable)


def weak_target(x: Any) -> Any:
    """What a weak reference or proxy points at, or None if that is gone."""
    try:
        return x() if issubclass(type(x), weakref.ref) else x.__repr__.__self__
    except (ReferenceError, AttributeError):
        return None


def contents(x: Any) -> list[Any]:
    """The objects that `x` refers to directly. A function's globals are left out."""
    kind = type(x)
    if issubclass(kind, NOT_FOLLOWED):
        return []
    if issubclass(kind, WEAK):
        return [weak_target(x)]
    if kind is types.FunctionType:
        return [x.__closure__, x.__defaults__, x.__kwdefaults__, vars(x)]
    if is_tf_function(x):
        parts = "python_function", "concrete_functions", "variables"
        return [getattr(x, name, None) for name in parts]
    if is_from_tensorflow(x) and isinstance(
        x, (tf.Tensor, tf.Graph, tf.data.Dataset, tf.data.Iterator, tf.distribute.Strategy)
    ):
        return []
    return gc.get_referents(x)


def named_by_code(x: Any) -> list[Any]:
    """The objects that a user's code reaches by name: globals and class attributes."""
    if type(x) is types.FunctionType:
        names = [] if package_of(x) in LIBRARIES else global_names(x.__code__)
        return [x.__globals__.get(name) for name in names]
    classes = (x if issubclass(type(x), type) else type(x)).__mro__
    return [y for cls in classes if package_of(cls) not in LIBRARIES for y in vars(cls).values()]


def global_names(code: types.CodeType) -> Iterator[str]:
    yield from (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from global_names(inner)


def walk(start: Any, follow: Callable[[Any], Iterable[Any]]) -> Iterator[tuple[Any, Any]]:
    """All that `start` leads to, nearest first, each with the last layer on the way to it."""
    seen, waiting = {id(start): start}, deque([(start, None)])
    while waiting:
        x, layer = waiting.popleft()
        yield x, layer
        layer = x if issubclass(type(x), keras.layers.Layer) else layer
        for part in follow(x):
            if type(part) not in (str, int, float) and id(part) not in seen:
                seen[id(part)] = part
                waiting.append((part, layer))


def holds_state(x: Any) -> bool:
    """Whether `x` leads to a layer, a metric or a variable, however far away."""
    return any(issubclass(type(y), STATE) or is_backend_variable(y) for y, _ in walk(x, contents))


def links_to(originals: dict[int, str], copy: Any) -> dict[str, str]:
    """Maps the name of each layer of `copy` that refers to an original to that original's name.

    `originals` maps each original's `id` to its name.
    """

    def follow(x: Any) -> list[Any]:
        return [] if id(x) in originals else [*contents(x), *named_by_code(x)]

    return {layer.name: originals[id(x)] for x, layer in walk(copy, follow) if id(x) in originals}
