"""What the backends differ in when a whole search is compiled."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
from keras import tree

from keras_attention._backend.attributes import left_as_found
from keras_attention._backend.keras_private import in_stateless_scope
from keras_attention._backend.modes import on_jax, on_tensorflow, tf
from keras_attention._backend.nests import tensors_of, with_tensors
from keras_attention._backend.tensors import Nest, is_floating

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


def for_each_shape(function: Callable[..., Nest], variables: list[Any]) -> Callable[..., Nest]:
    """`function(state, argument) -> (state, result)`, compiled by XLA where the backend has it.

    It reads the variables' present values. It changes the state in place where it can, since a
    copy of a cache would take as long as a step. So the old state must not be used again.
    """
    if on_tensorflow():
        return in_place_on_tensorflow(function)
    if not on_jax():
        return function
    import jax

    @functools.partial(jax.jit, donate_argnums=1)
    def pure(values: list[Any], floats: Nest, rest: Nest, argument: Nest) -> Nest:
        pairs = zip(tree.flatten(floats), tree.flatten(rest), strict=True)
        state = tree.pack_sequence_as(rest, [y if x is None else x for x, y in pairs])
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(state, argument)

    def run(state: Nest, argument: Nest) -> Nest:
        floats = tree.map_structure(lambda x: x if is_large(x) else None, state)
        rest = tree.map_structure(lambda x: None if is_large(x) else x, state)
        return pure([x.value for x in variables], floats, rest, argument)

    return run


def is_large(x: Any) -> bool:
    """Whether it is worth changing in place. A GPU keeps no int32 variable."""
    return x is not None and len(x.shape) > 2 and is_floating(x)


def in_place_on_tensorflow(function: Callable[..., Nest]) -> Callable[..., Nest]:
    """There XLA changes only variables in place, so the state's large tensors become variables.

    The nests must keep their structure. Their leaves are matched with a trace here, since
    `tf.function` takes as long for that as a small model does for a token.
    """
    traces: dict[Any, Any] = {}

    def trace(like: Nest) -> Any:
        def in_place(*leaves: Any) -> Nest:
            state, argument = with_tensors(like, leaves)
            new, result = function(as_tensors(state), argument)
            pairs = [*zip(tree.flatten(state), tree.flatten(new), strict=True)]
            for old, x in pairs:
                if is_large(old):
                    old.assign(x)
            return [None if is_large(old) else x for old, x in pairs], result

        compiled = tf.function(in_place, jit_compile=True, autograph=False)
        return compiled.get_concrete_function(*tensors_of(like))

    def run(state: Nest, argument: Nest) -> Nest:
        flat = [
            tf.Variable(x, trainable=False) if isinstance(x, tf.Tensor) and is_large(x) else x
            for x in tree.flatten(state)
        ]
        leaves = tensors_of((flat, argument))
        if (key := tuple((*x.shape, x.dtype) for x in leaves)) not in traces:
            traces[key] = trace([tree.pack_sequence_as(state, flat), argument])
        tensors = [x.handle if isinstance(x, tf.Variable) else x for x in leaves]
        small, result = traces[key]._call_flat(tensors, traces[key].captured_inputs)
        flat = [old if x is None else x for old, x in zip(flat, small, strict=True)]
        return tree.pack_sequence_as(state, flat), result

    return run


def as_tensors(state: Nest) -> Nest:
    """A state that a function of `for_each_shape` has returned, for any other use."""
    if not on_tensorflow():
        return state
    return tree.map_structure(lambda x: x.value() if isinstance(x, tf.Variable) else x, state)


def for_all_shapes(
    function: Callable[[Nest], Nest], specs: Nest, on_refusal: Callable[[Exception], None]
) -> Callable[[Nest], Nest]:
    """A graph on TensorFlow, and plain Python elsewhere. `specs` are `KerasTensor`s, or None.

    Code that decides by a length in Python cannot be one graph. It runs as Python too, and
    `on_refusal` is given the error.
    """
    if on_tensorflow():
        signature = specs and [tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), specs)]
        chosen = [tf.function(function, signature, autograph=False, reduce_retracing=True)]

        def run(argument: Nest) -> Nest:
            try:
                return chosen[0](argument)
            except TypeError as error:
                result, chosen[0] = function(argument), function  # a real mistake raises again
                on_refusal(error)
                return result

        return run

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
    """What a compiled function raises when it holds an operation that XLA lacks.

    Code that decides by a tensor's value in Python raises the second, as it is traced.
    """
    refusals = ("InvalidArgumentError", "OperatorNotAllowedInGraphError")
    return tuple(getattr(tf.errors, x) for x in refusals) if on_tensorflow() else ()
