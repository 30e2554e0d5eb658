"""Each backend's softmax, and a way to watch the operations that one thread runs eagerly."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from keras import ops, tree

from keras_attention._backend.modes import on_jax, on_tensorflow, on_torch, tf
from keras_attention._backend.tensors import Tensor

# It is given an operation's name in lower case, the tensors that it read and those that it made.
Watcher = Callable[[str, list[Tensor], list[Tensor]], None]
Intercepting = Callable[[Any, str, Callable[..., Any]], contextlib.AbstractContextManager[None]]

MATRIX_PRODUCTS = {"matmul", "batchmatmulv2", "batchmatmulv3", "bmm", "einsum", "dot_general"}
PRODUCTS = {"mul", "multiply"}
SUMS = {"sum", "reduce_sum"}


def softmax_functions() -> list[tuple[Any, str]]:
    """The module and the name of the function in which every softmax of this backend ends."""
    if on_tensorflow():
        from tensorflow.python.ops import gen_nn_ops

        return [(gen_nn_ops, "softmax")]
    if on_jax():
        import jax

        return [(jax.nn, "softmax")]
    if on_torch():
        import torch

        return [(torch.nn.functional, "softmax")]
    return []


def axis_of_softmax(*args: Any, **kwargs: Any) -> int:
    """From that function's arguments after the first. TensorFlow has moved the axis to the end."""
    axis = next(iter(args), kwargs.get("axis", kwargs.get("dim")))
    return axis if isinstance(axis, int) else -1


@contextlib.contextmanager
def watching(watcher: Watcher, intercepting: Intercepting) -> Iterator[None]:
    """`intercepting` is that of `_hooks/patching.py`, for what a backend has no hook for."""

    def tell(name: str, inputs: Any, outputs: Any) -> None:
        read, made = ([*filter(ops.is_tensor, tree.flatten(x))] for x in (inputs, outputs))
        watcher(name.strip("_").lower(), read, made)

    with contextlib.ExitStack() as stack:
        if on_tensorflow():
            watch_tensorflow(tell, intercepting, stack)
        elif on_jax():
            watch_jax(tell, intercepting, stack)
        elif on_torch():
            watch_torch(tell, stack)
        yield


def watch_tensorflow(tell: Any, intercepting: Intercepting, stack: contextlib.ExitStack) -> None:
    from tensorflow.python.framework import op_callbacks
    from tensorflow.python.framework.ops import _EagerTensorBase

    def callback(name: Any, inputs: Any, _: Any, outputs: Any, *__: Any, **where: Any) -> None:
        if where.get("graph") is None:
            tell(tf.compat.as_str(name), inputs, outputs)

    def copy(method: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        tell("identity", x, result := method(x, *args, **kwargs))
        return result

    op_callbacks.add_op_callback(callback)
    stack.callback(op_callbacks.remove_op_callback, callback)
    stack.enter_context(intercepting(_EagerTensorBase, "_copy", copy))  # an eager `tf.identity`


def watch_jax(tell: Any, intercepting: Intercepting, stack: contextlib.ExitStack) -> None:
    import jax
    from jax.extend.core import Primitive

    def bind(method: Any, primitive: Any, /, *args: Any, **kwargs: Any) -> Any:
        tell(primitive.name, args, result := method(primitive, *args, **kwargs))
        return result

    stack.enter_context(jax.disable_jit())  # a compiled function does not show its operations
    stack.enter_context(intercepting(Primitive, "bind", bind))


def watch_torch(tell: Any, stack: contextlib.ExitStack) -> None:
    from torch.overrides import TorchFunctionMode

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function: Any, _: Any, args: Any = (), kw: Any = None) -> Any:
            result = function(*args, **(kw or {}))
            tell(getattr(function, "__name__", ""), [args, [*(kw or {}).values()]], result)
            return result

    stack.enter_context(Watching())
