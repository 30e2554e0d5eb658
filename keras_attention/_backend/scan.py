"""The loop over a sequence. It is traced once, and its backward pass takes linear time."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops, tree

from keras_attention._backend.keras_private import weights_read_once
from keras_attention._backend.modes import is_abstract, is_for_xla, on_jax, tf
from keras_attention._backend.nests import tensors_of, with_tensors
from keras_attention._backend.portable import AppendedRows, Rows, with_shape
from keras_attention._backend.tensors import Nest, Tensor

Body = Callable[[Tensor, Nest, Nest], tuple[Nest, list[Tensor]]]
Spec = tuple[tuple[Tensor, ...], str]  # a shape and a dtype


def scan(
    step: Body, state: Nest, sequences: Nest, outputs: Sequence[Spec], layer: Any, axis: int = 1
) -> tuple[Nest, list[Tensor]]:
    """Runs `step(t, state, slices) -> (state, outputs)` along an axis of the `sequences`.

    Returns the last state and the stacked outputs. `outputs` describes those of one step, which
    only TensorFlow needs. `step` is code of `layer`, or assigns no variable if that is None.
    """
    tensors = tensors_of(sequences)

    def body(t: Tensor, state: Nest, slices: Sequence[Tensor]) -> tuple[Nest, list[Tensor]]:
        return step(t, state, with_tensors(sequences, slices))

    def swapped(x: Tensor) -> Tensor:
        return ops.swapaxes(x, 0, axis) if axis else x

    # Outside a trace, a layer's code must see values. JAX can compile any other code right away.
    compiles = is_abstract([state, tensors]) or (on_jax() and layer is None)
    if tensors[0].shape[axis] == 1 or not compiles:
        # JAX would compile each slice of `unstack`, but its own iteration takes many at once.
        columns = [swapped(x) if on_jax() else ops.unstack(x, axis=axis) for x in tensors]
        steps = []
        for t, slices in enumerate(zip(*columns, strict=True)):
            state, made = body(t, state, slices)
            steps.append(made)
        return state, [ops.stack(column, axis=axis) for column in zip(*steps, strict=True)]
    if on_jax():
        state, stacks = in_jax(body, state, [*map(swapped, tensors)], layer)
    else:
        with contextlib.nullcontext() if layer is None else weights_read_once(layer):
            state, stacks = in_tensorflow(body, state, [*map(swapped, tensors)], outputs)
    return state, [*map(swapped, stacks)]


def in_tensorflow(
    step: Body, state: Nest, by_time: list[Tensor], specs: Sequence[Spec]
) -> tuple[Nest, list[Tensor]]:
    length = ops.shape(by_time[0])[0]
    # Reading from arrays, not slicing: a slice's gradient is as large as the whole sequence.
    sources = [tf.TensorArray(x.dtype, length).unstack(x) for x in by_time]
    rows = AppendedRows if is_for_xla() else Rows
    stores = [rows(length, shape, dtype) for shape, dtype in specs]

    def body(t: Tensor, old: Nest, handles: list[Any]) -> tuple[Tensor, Nest, list[Any]]:
        new, outputs = step(t, old, [source.read(t) for source in sources])
        new = tree.map_structure(lambda x, like: with_shape(x, like.shape), new, old)
        return t + 1, new, [rows.write(h, t, x) for h, x in zip(handles, outputs, strict=True)]

    _, state, handles = tf.while_loop(
        lambda t, *_: t < length,
        body,
        (0, state, [store.reserve() for store in stores]),
        maximum_iterations=length,  # XLA needs it to size the backward pass's storage
    )
    return state, [store.stack(handle) for store, handle in zip(stores, handles, strict=True)]


def in_jax(step: Body, state: Nest, by_time: list[Tensor], layer: Any) -> Any:
    """What a step assigns, such as a cell's seed, can leave the loop only as part of its state."""
    import jax

    stacks = [ops.arange(by_time[0].shape[0]), *by_time]
    if layer is None:
        return jax.lax.scan(lambda old, x: step(x[0], old, x[1:]), state, stacks)
    fixed = [(variable, variable.value) for variable in layer.trainable_variables]
    others, assigned = layer.non_trainable_variables, set[int]()

    def body(carry: Nest, inputs: Nest) -> tuple[Nest, list[Tensor]]:
        (t, *slices), (state, values) = inputs, carry
        mapping = [*fixed, *zip(others, values, strict=True)]
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            state, outputs = step(t, state, slices)
        new = [scope.get_current_value(variable) for variable in others]
        assigned.update(i for i, value in enumerate(values) if new[i] is not value)
        return (state, new), outputs

    start = state, [variable.value for variable in others]
    (state, values), stacks = jax.lax.scan(body, start, stacks)
    for i in assigned:
        others[i].assign(values[i])
    return state, stacks
