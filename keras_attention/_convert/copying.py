"""Copies a model object by object, so that any layer in it can be exchanged on the way.

`keras.models.clone_model` cannot do this, because it goes through configs. It does not take a
subclassed model, and a user's block would create its original attention layer again.
"""

import contextlib
import copy
import functools
import inspect
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import keras

from keras_attention._backend.keras_private import (
    copy_layer,
    copy_operation,
    retrack,
    tf_function_options,
)
from keras_attention._backend.modes import tf
from keras_attention._convert.references import (
    WEAK,
    holds_state,
    is_backend_variable,
    is_tf_function,
    package_of,
    weak_target,
)


class Copier:
    """Copies each layer, each variable and each object that refers to one. The rest is shared.

    An object that cannot be copied is shared too, and `check_apart` finds it afterwards.
    """

    def __init__(self, exchange: Callable[[Any], Any | None]) -> None:
        self.exchange = exchange
        self.copies: dict[int, tuple[Any, Any]] = {}  # holds the original, so its id is not reused
        # One memo for all, so that a Keras variable and the backend's one inside it stay tied.
        self.deep_copy = functools.partial(copy.deepcopy, memo={})

    def __call__(self, x: Any) -> Any:
        if x is None or type(x) in (str, int, float, bool):
            return x
        if id(x) in self.copies:
            return self.copies[id(x)][1]
        if issubclass(type(x), WEAK):
            return self.weak_reference(x)
        if isinstance(x, dict | list | set | deque):
            return self.container(x)
        if isinstance(x, tuple | frozenset):
            return getattr(x, "_make", tuple if isinstance(x, tuple) else frozenset)(map(self, x))
        if is_backend_variable(x) or isinstance(
            x, keras.Variable | keras.dtype_policies.DTypePolicyMap
        ):
            return self.keep(x, self.deep_copy(x))
        if isinstance(x, keras.layers.InputLayer):
            return self.keep(x, type(x).from_config(x.get_config()))
        if isinstance(x, keras.Operation):
            return self.operation(x)
        if isinstance(x, keras.Optimizer):
            return self.optimizer(x)
        return self.holder(x) if holds_state(x) else x

    def keep(self, x: Any, twin: Any) -> Any:
        """Records the copy of `x`. An earlier copy wins, as a cycle may have led back to `x`."""
        return self.copies.setdefault(id(x), (x, twin))[1]

    def operation(self, x: Any) -> Any:
        if (other := self.exchange(x)) is not None:
            return self.keep(x, other)
        twin = self.keep(x, x.__class__.__new__(x.__class__))
        if isinstance(x, keras.layers.Layer):
            copy_layer(twin, x, self)
        else:
            copy_operation(twin, x)
        return twin

    def optimizer(self, x: Any) -> Any:
        """Creates a fresh optimizer, because one that has run cannot take other weights."""
        try:
            return self.keep(x, type(x).from_config(x.get_config()))
        except (NotImplementedError, TypeError, ValueError):  # it, or its schedule, has no config
            return x

    def weak_reference(self, x: Any) -> Any:
        """Redirects a weak reference only to an existing copy: nothing would hold a new one."""
        if id(target := weak_target(x)) not in self.copies or type(x) not in WEAK:
            return x
        return (weakref.ref if type(x) is weakref.ref else weakref.proxy)(self(target))

    def container(self, x: Any) -> Any:
        twin: Any
        if type(x) in (dict, list, set) or package_of(type(x)) in ("keras", "tensorflow"):
            # The copy is a plain container, without the wrapper that tracks for the original layer.
            twin = next(kind for kind in (OrderedDict, dict, list, set) if isinstance(x, kind))()
        elif holds_state(x):
            (twin := copy.copy(x)).clear()
        else:
            return x
        self.keep(x, twin)
        if isinstance(twin, defaultdict):
            twin.default_factory = self(twin.default_factory)
        if isinstance(twin, dict):
            for key, value in x.items():
                twin[self(key)] = self(value)
        else:
            (twin.update if isinstance(twin, set) else twin.extend)(map(self, x))
        return twin

    def holder(self, x: Any) -> Any:
        """Copies any other object that refers to state: a callable, a `SeedGenerator`, a metric."""
        if isinstance(x, types.MethodType):
            return self.keep(x, types.MethodType(self(x.__func__), self(x.__self__)))
        if isinstance(x, types.FunctionType):
            return self.function(x)
        if is_tf_function(x):
            return self.tf_function(x)
        if isinstance(x, functools.partial):
            twin = functools.partial.__new__(
                type(x), self(x.func), *self(x.args), **self(x.keywords)
            )
            return self.fill(self.keep(x, twin), x)
        try:
            new = type(x)() if type(x) is types.SimpleNamespace else object.__new__(type(x))
        except TypeError:  # it is written in C, as a function of `jax.jit` is
            return x
        self.fill(self.keep(x, new), x)
        for name, slot in inspect.getmembers(type(x), inspect.ismemberdescriptor):
            if not name.startswith("__"):
                with contextlib.suppress(AttributeError):  # the slot is empty
                    slot.__set__(new, self(slot.__get__(x)))
        if isinstance(x, keras.metrics.Metric):
            retrack(new)
        return new

    def fill(self, twin: Any, x: Any) -> Any:
        for name, value in {**getattr(x, "__dict__", {})}.items():
            vars(twin)[name] = self(value)
        return twin

    def function(self, x: Any) -> Any:
        """Copies a function, with its closure and its default arguments."""
        cells = x.__closure__ or ()
        # The cells are made first and filled last, as a function may close over itself.
        new = [cell for cell in cells if id(cell) not in self.copies and holds_state(cell)]
        for cell in new:
            self.keep(cell, types.CellType())
        twin = types.FunctionType(x.__code__, x.__globals__, x.__name__, None, self(cells))
        self.keep(x, twin)
        for name in ("__defaults__", "__kwdefaults__", "__module__", "__qualname__", "__doc__"):
            setattr(twin, name, self(getattr(x, name)))
        for cell in new:
            self(cell).cell_contents = self(cell.cell_contents)
        return self.fill(twin, x)

    def tf_function(self, x: Any) -> Any:
        """Creates a `tf.function` with the same options and no traces."""
        if type(x) is not type(tf.function(len)):  # a graph, which has no Python left to copy
            return x
        return self.keep(x, tf.function(self(x.python_function), **tf_function_options(x)))
