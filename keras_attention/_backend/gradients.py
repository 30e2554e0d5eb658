"""Gradients, which `keras.ops` cannot take."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_attention._backend.modes import (
    is_abstract,
    is_taped,
    on_jax,
    on_tensorflow,
    on_torch,
    tf,
)
from keras_attention._backend.tensors import Tensor

Function = Callable[..., list[Tensor]]


def may_be_differentiated(sources: Callable[[], list[Tensor]]) -> bool:
    """Whether a gradient may be taken of what is computed from `sources()`."""
    if on_tensorflow():
        return is_taped()
    if on_torch():  # where a source may be a Keras variable, which does not tell
        return any(ops.convert_to_tensor(x).requires_grad for x in sources())
    return on_jax()  # which does not tell either


def without_keeping(function: Function, sources: Sequence[Tensor]) -> list[Tensor]:
    """`function(*sources)`, which the backward pass computes again."""
    if not on_tensorflow():
        return list(keras.remat(function)(*sources))

    # Not `tf.recompute_grad`, which has no second derivative.
    @tf.custom_gradient
    def forgetful(*sources: Tensor) -> tuple[list[Tensor], Any]:
        return function(*sources), lambda *upstream: pull_back(function, sources, upstream)

    return list(forgetful(*sources))


def fold_without_keeping(step: Callable[[Any, Any], Any], start: Any, stacks: list[Tensor]) -> Any:
    """On JAX. Folds `step(so_far, slices)`, each of which the backward pass computes again."""
    import jax

    again = jax.checkpoint(lambda *given: (step(*given), None), prevent_cse=False)
    return jax.lax.scan(again, start, stacks)[0]


def with_tangent(
    forward: Callable[..., Any], tangent: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """On JAX. `forward` gives a result and what to keep, and this function only the result.

    Its derivative is `tangent(arguments, result, kept, tangents of the arguments)`.
    """
    import jax

    function = jax.custom_jvp(lambda *arguments: forward(*arguments)[0])

    @function.defjvp
    def _(arguments: Any, tangents: Any) -> tuple[Tensor, Tensor]:
        result, kept = forward(*arguments)
        return result, tangent(arguments, result, kept, tangents)

    return function


def read_now(x: Tensor) -> Tensor:
    """A variable's present value. On TensorFlow, `keras.ops` would pass the variable through."""
    return (tf if on_tensorflow() else ops).convert_to_tensor(x)


def pull_back(
    function: Callable[..., list[Tensor]], sources: Sequence[Tensor], upstream: Sequence[Tensor]
) -> list[Tensor]:
    """The gradients of `function(*sources)`, by TensorFlow's automatic differentiation."""
    # In a loop these are tensors of another graph, whose gradients a tape would lose.
    sources = [tf.identity(x) for x in sources]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        results = function(*sources)
    found = tape.gradient(results, sources, list(upstream), unconnected_gradients="zero")
    return [tf.convert_to_tensor(x) for x in found]


def is_recomputing() -> bool:
    """Whether the caller is being run again for the backward pass of `keras.remat`.

    JAX runs it only once. The other two give no sign of it but their own frames on the stack.
    """
    name = "inner_recompute_grad" if on_tensorflow() else "recompute_fn"
    frame: Any = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != name:
        frame = frame.f_back
    return frame is not None


def refusing_gradient(x: Tensor, message: str) -> Tensor:
    """Returns x, but raises if its gradient is taken. Under `jax.jit`, the gradient is NaN."""
    if on_tensorflow():  # where saving a SavedModel would run a custom gradient
        if is_taped():
            raise ValueError(message)
        return x

    def refuse(*given: Any, **_: Any) -> tuple[Tensor]:
        if on_jax() and is_abstract(given):  # `export` traces a gradient that nobody asked for
            return (given[-1] * float("nan"),)
        raise ValueError(message)

    if not on_jax():
        return ops.custom_gradient(lambda x: (ops.copy(x), refuse))(x)
    import jax

    same = jax.custom_vjp(lambda x: x)  # not `ops.custom_gradient`, which always traces `refuse`
    same.defvjp(lambda x: (x, None), refuse)
    return same(x)
