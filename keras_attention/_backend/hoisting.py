"""Moves work that depends on weights alone out of a TensorFlow loop, while the loop is traced.

Such work is a cast for mixed precision, the unpacking of int4, or the merging of LoRA. It stands in
the layers' own code, and a graph would repeat it at every turn.
"""

import contextlib
from typing import Any

import keras
from keras import tree

from keras_attention._backend.keras_private import handles_of
from keras_attention._backend.modes import is_traced, tf
from keras_attention._backend.operations import Intercepting
from keras_attention._backend.tensors import Tensor

DEEPEST_CONSTANT = 4  # operations, such as those that take one size from a shape


def hoisting(weights: list[Any], intercepting: Intercepting) -> Any:
    """A context for loops that do not change `weights`."""
    if not is_traced():
        return contextlib.nullcontext()
    from tensorflow.python.framework import op_def_library

    return intercepting(op_def_library, "_apply_op_helper", Hoister(weights))


class Hoister:
    """Sees each operation that TensorFlow makes, and makes some of them in the outer graph."""

    def __init__(self, weights: list[Any]) -> None:
        self.outer: Any = tf.compat.v1.get_default_graph()
        # By their ids, which stay valid since the tensors are kept here.
        self.from_weights = {id(x): x for x in handles_of(weights)}

    def __call__(self, make: Any, kind: str, name: str | None = None, **arguments: Any) -> Any:
        outer: Any = getattr(tf.compat.v1.get_default_graph(), "outer_graph", None)
        if outer is not self.outer:
            return make(kind, name, **arguments)
        arguments = {
            key: tf.convert_to_tensor(x) if isinstance(x, tf.Variable | keras.Variable) else x
            for key, x in arguments.items()
        }
        tensors = [x for x in tree.flatten(arguments) if tf.is_tensor(x)]
        others = [x for x in tensors if id(x) not in self.from_weights]
        if len(others) == len(tensors) or not all(map(is_constant, others)):
            return make(kind, name, **arguments)

        def outside(x: Any) -> Any:
            return self._copy(x) if any(x is other for other in others) else x

        with self.outer.as_default():
            *_, outputs = made = make(kind, name, **tree.map_structure(outside, arguments))
        self.from_weights |= {id(x): x for x in outputs}
        return made

    def _copy(self, constant: Tensor) -> Tensor:
        if not tf.is_symbolic_tensor(constant) or constant.graph is self.outer:
            return constant
        op = constant.op
        inputs, dtypes = [*map(self._copy, op.inputs)], [x.dtype for x in op.outputs]
        twin = self.outer.create_op(op.type, inputs, dtypes, attrs=dict(op.node_def.attr))
        return twin.outputs[constant.value_index]


def is_constant(x: Tensor, depth: int = DEEPEST_CONSTANT) -> bool:
    if not tf.is_symbolic_tensor(x):
        return isinstance(x, tf.Tensor) and x.dtype != tf.resource
    if x.op.type == "Placeholder" or x.op.op_def.is_stateful or not depth:
        return False
    return all(is_constant(y, depth - 1) for y in x.op.inputs)
