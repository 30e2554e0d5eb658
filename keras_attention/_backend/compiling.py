"""What the backends differ in when a whole search is compiled."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras

from keras_attention._backend.attributes import left_as_found
from keras_attention._backend.keras_private import in_stateless_scope
from keras_attention._backend.modes import on_jax, on_tensorflow, tf
from keras_attention._backend.tensors import Nest

Method = TypeVar("Method", bound=Callable[..., Any])


def right_now() -> contextlib.AbstractContextManager[Any]:
    """Inside, operations give values, even if the caller is being traced."""
    if not on_jax():
        return tf.init_scope() if on_tensorflow() else contextlib.nullcontext()
    import jax

    return jax.ensure_compile_time_eval()


@contextlib.contextmanager
def unchanging(model: Any) -> Iterator[None]:
    """Inside, nothing in the model changes. A scope that is already open keeps its values."""
    scope = contextlib.nullcontext() if in_stateless_scope() else keras.StatelessScope()
    with left_as_found(model), scope:
        yield


def for_each_shape(
    function: Callable[[Nest], Nest], variables: list[Any]
) -> Callable[[Nest], Nest]:
    """Compiled by XLA, where the backend has it. It reads the variables' present values."""
    if on_tensorflow():
        return tf.function(function, jit_compile=True, autograph=False)
    if not on_jax():
        return function
    import jax

    @jax.jit
    def pure(values: list[Any], argument: Nest) -> Nest:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(argument)

    return lambda argument: pure([x.value for x in variables], argument)


def for_all_shapes(
    function: Callable[[Nest], Nest], specs: Nest, on_refusal: Callable[[Exception], None]
) -> Callable[[Nest], Nest]:
    """One graph on TensorFlow, and plain Python elsewhere. `specs` are `KerasTensor`s.

    Code that decides by a length in Python cannot be one graph. It runs as Python too, and
    `on_refusal` is given the error.
    """
    if on_tensorflow():
        signature = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), specs)

        @functools.cache
        def traced() -> Callable[[Nest], Nest]:
            try:
                return tf.function(function, [signature], autograph=False).get_concrete_function()
            except TypeError as error:
                on_refusal(error)
                return function

        return lambda argument: traced()(argument)

    def as_python(argument: Nest) -> Nest:
        if not on_jax():
            return function(argument)
        import jax

        with jax.disable_jit():
            return function(argument)

    return as_python


def without_autograph(method: Method) -> Method:
    """A caller's `tf.function` would otherwise rewrite all the code that `method` reaches."""
    return tf.autograph.experimental.do_not_convert(method) if on_tensorflow() else method


def xla_refusals() -> tuple[type[Exception], ...]:
    """What a compiled function raises when it holds an operation that XLA lacks."""
    return (tf.errors.InvalidArgumentError,) if on_tensorflow() else ()
