"""A loop along axis 1 that is traced once, on each backend that traces."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_attention._backend.keras_private import weights_read_once
from keras_attention._backend.modes import is_abstract, is_for_xla, on_jax, tf
from keras_attention._backend.portable import AppendedRows, Rows, with_shape
from keras_attention._backend.tensors import Nest, Tensor

Step = Callable[[Tensor, Nest, list[Tensor]], tuple[Nest, list[Tensor]]]
Spec = tuple[tuple[Tensor, ...], str]  # a shape and a dtype


def scan(
    step: Step, state: Nest, sequences: list[Tensor], outputs: list[Spec], layer: Any
) -> tuple[Nest, list[Tensor]]:
    """Runs `step(t, state, inputs) -> (state, outputs)`, which is code of `layer`.

    Returns the last state and the stacked outputs. `outputs` describes those of one step.
    """
    if not is_abstract([state, sequences]):
        return in_python(step, state, sequences)
    by_time = [ops.swapaxes(x, 0, 1) for x in sequences]
    if on_jax():
        state, stacks = in_jax(step, state, by_time, layer)
    else:
        with weights_read_once(layer):
            state, stacks = in_tensorflow(step, state, by_time, outputs)
    return state, [ops.swapaxes(x, 0, 1) for x in stacks]


def in_python(step: Step, state: Nest, sequences: list[Tensor]) -> tuple[Nest, list[Tensor]]:
    def slices(x: Tensor) -> Any:
        # JAX would compile each slice of `unstack`, but its own iteration takes many at once.
        return ops.swapaxes(x, 0, 1) if on_jax() else ops.unstack(x, axis=1)

    steps = []
    for t, inputs in enumerate(zip(*map(slices, sequences), strict=True)):
        state, outputs = step(t, state, list(inputs))
        steps.append(outputs)
    return state, [ops.stack(column, axis=1) for column in zip(*steps, strict=True)]


def in_tensorflow(
    step: Step, state: Nest, by_time: list[Tensor], specs: list[Spec]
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


def in_jax(step: Step, state: Nest, by_time: list[Tensor], layer: Any) -> tuple[Nest, list[Tensor]]:
    """What a step assigns, such as a cell's seed, can leave the loop only as part of its state."""
    import jax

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
    (state, values), stacks = jax.lax.scan(body, start, [ops.arange(by_time[0].shape[0]), *by_time])
    for i in assigned:
        others[i].assign(values[i])
    return state, stacks
