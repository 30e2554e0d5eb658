"""Each backend's softmax, and a way to watch the operations that one thread runs eagerly."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from keras import ops, tree

from keras_attention._backend.modes import on_jax, on_tensorflow, on_torch, tf
from keras_attention._backend.tensors import Tensor

Intercepting = Callable[[Any, str, Callable[..., Any]], contextlib.AbstractContextManager[None]]

MATRIX_PRODUCTS = {"matmul", "batchmatmulv2", "batchmatmulv3", "bmm", "einsum", "dot_general"}
PRODUCTS = {"mul", "multiply"}
SUMS = {"sum", "reduce_sum"}


class EagerOp(NamedTuple):
    """One operation of the backend, which has just run."""

    name: str  # in lower case
    inputs: list[Tensor]
    outputs: list[Tensor]
    settings: Any  # TensorFlow's attributes, JAX's parameters, or PyTorch's positional arguments
    # Runs it again. It is given a function that returns the tensor to use for each input.
    rerun: Callable[[Callable[[Tensor], Tensor]], list[Tensor]]


def permutation(op: EagerOp) -> list[int]:
    """The order in which the output has the axes of the first input: 0, 1, ... if they stay."""
    x, y = op.inputs[0], op.outputs[0]
    if on_torch():
        # PyTorch has a dozen ways to transpose, and each only reorders the sizes and the strides.
        before, after = (sorted(zip(t.shape, t.stride(), itertools.count())) for t in (x, y))
        if x.data_ptr() == y.data_ptr() and [a[:2] for a in before] == [a[:2] for a in after]:
            return [a[2] for _, a in sorted(zip((a[2] for a in after), before, strict=True))]
    elif op.name == "transpose":
        return [*map(int, op.settings["permutation"] if on_jax() else op.inputs[1])]
    return [*range(len(x.shape))]


def shared_axes(op: EagerOp, operand: int) -> list[int]:
    """The axes of one operand of a product along which the other operand varies too."""
    rank, other = len(op.inputs[operand].shape), tuple(op.inputs[not operand].shape)
    ours, theirs = [*range(-rank, 0)], [*range(-len(other), 0)]  # as broadcasting aligns them
    if op.name == "dot_general":
        return list(op.settings["dimension_numbers"][1][operand])
    if op.name == "einsum":
        texts = (tf.compat.as_str_any(x) if on_tensorflow() else x for x in op.settings)
        equation = next(x for x in texts if isinstance(x, str) and "," in x)
        terms = equation.replace(" ", "").partition("->")[0].split(",")
        ours, theirs = labels(terms[operand], rank), labels(terms[not operand], len(other))
    elif op.name in MATRIX_PRODUCTS:
        theirs = theirs[:-2]
    varying = [label for label, size in zip(theirs, other, strict=False) if size > 1]
    return [axis for axis, label in enumerate(ours) if label in varying]


def labels(term: str, rank: int) -> list[Any]:
    """A label for each axis of an `einsum` operand. Those of an ellipsis count from its end."""
    first, _, last = term.partition("...")
    return [*first, *range(len(first + last) - rank, 0), *last]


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


def arithmetic_functions() -> list[tuple[Any, str]]:
    """The owner and the name of each function by which a layer adds or multiplies two tensors."""
    operators = ["__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__"]
    modules, classes = [ops], []
    if on_tensorflow():
        modules, classes = [ops, tf], [tf.Tensor]
    elif on_jax():
        import jax
        from jax._src.array import ArrayImpl

        classes = [ArrayImpl, jax.core.Tracer]
    elif on_torch():
        import torch

        classes, operators = [torch.Tensor], [*operators, "__iadd__", "__imul__"]
        for name in operators:  # which it inherits from a class that cannot be changed
            setattr(torch.Tensor, name, getattr(torch.Tensor, name))
    functions = itertools.product(modules, ("add", "subtract", "multiply"))
    return [*functions, *itertools.product(classes, operators)]


def axis_of_softmax(*args: Any, **kwargs: Any) -> int:
    """From that function's arguments after the first. TensorFlow has moved the axis to the end."""
    axis = next(iter(args), kwargs.get("axis", kwargs.get("dim")))
    return axis if isinstance(axis, int) else -1


@contextlib.contextmanager
def watching(watcher: Callable[[EagerOp], None], intercepting: Intercepting) -> Iterator[None]:
    """`intercepting` is that of `_hooks/patching.py`, for what a backend has no hook for.

    These blocks do not nest: on JAX, an inner one would hide the operations from the outer one.
    """

    def tensors(nest: Any) -> list[Tensor]:
        return [*filter(ops.is_tensor, tree.flatten(nest))]

    def tell(name: str, inputs: Any, outputs: Any, settings: Any = (), run: Any = None) -> None:
        def rerun(replace: Callable[[Tensor], Tensor]) -> list[Tensor]:
            return tensors(run(tree.map_structure(replace, inputs)))

        watcher(
            EagerOp(name.strip("_").lower(), tensors(inputs), tensors(outputs), settings, rerun)
        )

    with contextlib.ExitStack() as stack:
        if on_tensorflow():
            watch_tensorflow(tell, intercepting, stack)
        elif on_jax():
            watch_jax(tell, intercepting, stack)
        elif on_torch():
            watch_torch(tell, stack)
        yield


def watch_tensorflow(tell: Any, intercepting: Intercepting, stack: contextlib.ExitStack) -> None:
    from tensorflow.python.eager import context, execute
    from tensorflow.python.framework import op_callbacks
    from tensorflow.python.framework.ops import _EagerTensorBase

    def callback(name: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **where: Any) -> None:
        def run(inputs: Any) -> Any:
            tensors = [*map(tf.convert_to_tensor, inputs)]
            return execute.quick_execute(name, len(outputs), tensors, attrs, context.context())

        if where.get("graph") is None:
            tell(tf.compat.as_str(name), inputs, outputs, attrs, run)

    def copy(method: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        tell("identity", x, result := method(x, *args, **kwargs))
        return result

    op_callbacks.add_op_callback(callback)
    stack.callback(op_callbacks.remove_op_callback, callback)
    stack.enter_context(intercepting(_EagerTensorBase, "_copy", copy))  # an eager `tf.identity`
    stack.enter_context(intercepting(_EagerTensorBase, "_numpy", functools.partial(read, tell)))


def read(tell: Any, method: Any, x: Tensor) -> Any:
    """For a method by which Python reads a tensor's values."""
    tell("numpy", x, ())
    return method(x)


def watch_jax(tell: Any, intercepting: Intercepting, stack: contextlib.ExitStack) -> None:
    import jax
    from jax._src.array import ArrayImpl
    from jax.extend.core import Primitive

    def bind(method: Any, primitive: Any, /, *args: Any, **kwargs: Any) -> Any:
        def run(inputs: Any) -> Any:
            return method(primitive, *inputs, **kwargs)

        tell(primitive.name, args, result := run(args), kwargs, run)
        return result

    stack.enter_context(jax.disable_jit())  # a compiled function does not show its operations
    stack.enter_context(intercepting(Primitive, "bind", bind))
    stack.enter_context(intercepting(ArrayImpl, "__bool__", functools.partial(read, tell)))


def watch_torch(tell: Any, stack: contextlib.ExitStack) -> None:
    from torch.overrides import TorchFunctionMode

    class WatchingMode(TorchFunctionMode):
        def __torch_function__(self, function: Any, _: Any, args: Any = (), kw: Any = None) -> Any:
            def run(inputs: Any) -> Any:
                return function(*inputs[0], **dict(zip(kw or {}, inputs[1], strict=True)))

            result = run(inputs := [args, [*(kw or {}).values()]])
            tell(getattr(function, "__name__", ""), inputs, result, args, run)
            return result

    stack.enter_context(WatchingMode())
