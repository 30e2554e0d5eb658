"""Copies a model object by object, so that any layer in it can be exchanged on the way.

`keras.models.clone_model` goes through configs. It takes no subclassed model, and a user's block
would make its attention layer anew.
"""

import copy
import types
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_attention._layers.keras_private import copy_layer, copy_operation

STATE = (keras.Variable, tf.Variable, keras.dtype_policies.DTypePolicyMap)


class Copier:
    """Copies layers and state, once each, and whatever holds them. The rest is shared."""

    def __init__(self, exchange: Callable[[Any], Any | None]) -> None:
        self.exchange = exchange
        self.copies: dict[int, tuple[Any, Any]] = {}  # the original too, which keeps its id taken

    def __call__(self, x: Any) -> Any:
        if id(x) in self.copies:
            return self.copies[id(x)][1]
        if isinstance(x, dict):
            return {key: self(value) for key, value in x.items()}
        if isinstance(x, list | set):
            return (list if isinstance(x, list) else set)(map(self, x))
        if isinstance(x, tuple):
            return getattr(x, "_make", tuple)(map(self, x))
        if isinstance(x, STATE):
            return self.keep(x, copy.deepcopy(x))
        if isinstance(x, keras.layers.InputLayer | keras.metrics.Metric):
            return self.keep(x, type(x).from_config(x.get_config()))
        if isinstance(x, keras.Operation):
            return self.operation(x)
        if isinstance(x, types.MethodType):
            return types.MethodType(x.__func__, self(x.__self__))
        if isinstance(x, types.FunctionType):
            return self.function(x)
        return self.holder(x)

    def keep(self, x: Any, twin: Any) -> Any:
        self.copies[id(x)] = x, twin
        return twin

    def operation(self, x: Any) -> Any:
        if (other := self.exchange(x)) is not None:
            return self.keep(x, other)
        twin = self.keep(x, x.__class__.__new__(x.__class__))
        if isinstance(x, keras.layers.Layer):
            copy_layer(twin, x, self)
        else:
            copy_operation(twin, x)
        return twin

    def function(self, x: Any) -> Any:
        """A `lambda` that closes over a layer must call the copy."""
        contents = [cell.cell_contents for cell in x.__closure__ or ()]
        if not holds_state(contents):
            return x
        cells = tuple(types.CellType() for _ in contents)
        twin = self.keep(
            x, types.FunctionType(x.__code__, x.__globals__, None, x.__defaults__, cells)
        )
        twin.__kwdefaults__ = x.__kwdefaults__
        for cell, content in zip(cells, contents, strict=True):
            cell.cell_contents = self(content)
        return twin

    def holder(self, x: Any) -> Any:
        """A plain object with layers or state of its own, as a `SeedGenerator` is."""
        is_shared = isinstance(x, type | types.ModuleType | keras.KerasTensor | keras.Optimizer)
        if is_shared or not holds_state(getattr(x, "__dict__", None)):
            return x
        twin = self.keep(x, object.__new__(type(x)))
        vars(twin).update(self(vars(x)))
        return twin


def holds_state(x: Any) -> bool:
    if isinstance(x, dict | list | tuple):
        return any(map(holds_state, x.values() if isinstance(x, dict) else x))
    return isinstance(x, (keras.layers.Layer, keras.Variable, tf.Variable))
