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

from keras_attention._backend.keras_private import all_layers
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


def referents(x: Any) -> list[Any]:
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
        return [] if package_of(x) in LIBRARIES else [*globals_read(x.__code__, x.__globals__)]
    classes = (x if issubclass(type(x), type) else type(x)).__mro__
    return [y for cls in classes if package_of(cls) not in LIBRARIES for y in vars(cls).values()]


def globals_read(code: types.CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    """The globals that the code names. Those of another module count too, as in `shared.layer`."""
    last = None
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            yield (last := scope.get(step.argval))
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and type(last) is types.ModuleType:
            yield (last := vars(last).get(step.argval))
        elif isinstance(step.argval, types.CodeType):
            yield from globals_read(step.argval, scope)
        else:
            last = None


def reachable(start: Any, follow: Callable[[Any], Iterable[Any]]) -> Iterator[tuple[Any, Any]]:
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
    return any(
        issubclass(type(y), STATE) or is_backend_variable(y) for y, _ in reachable(x, referents)
    )


def path_of(layer: Any) -> str:
    return str(layer.path or layer.name)


def check_apart(copy: Any, original: Any) -> None:
    """Refuses a copy from which a layer or a variable of the original can still be reached."""
    names = {id(layer): path_of(layer) for layer in all_layers(original)}
    for x in original.variables:
        names |= {id(y): x.path for y in (x, *filter(is_backend_variable, [x.value]))}
    for x, holder in reachable(copy, lambda y: [*referents(y), *named_by_code(y)]):
        if id(x) in names:
            raise ValueError(
                f"`convert` cannot copy '{holder.name}', which reaches '{names[id(x)]}' through a "
                "global variable, a class or a compiled function, so the copy would use and train "
                "the original's weights. Keep that layer or weight in an attribute, and use it "
                "from there, as in `self.attention(x, x)`."
            )
