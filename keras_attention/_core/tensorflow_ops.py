"""What `keras.ops` lacks: ragged tensors, run-time errors and a scan with outputs of its own."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import ops, tree

from keras_attention._core.tensors import Nest, Tensor


def on_tensorflow() -> bool:
    return bool(keras.backend.backend() == "tensorflow")


def is_ragged(x: Any) -> bool:
    if isinstance(x, keras.KerasTensor):
        return bool(getattr(x, "ragged", False))
    return isinstance(x, tf.RaggedTensor)


def to_padded(x: Tensor) -> tuple[Tensor, Tensor]:
    """A ragged (batch, length, ...) tensor as a dense one and its mask."""
    dense = x.to_tensor()
    return dense, tf.sequence_mask(x.row_lengths(), tf.shape(dense)[1])


def to_ragged(x: Tensor, like: Tensor) -> Tensor:
    return tf.RaggedTensor.from_tensor(
        x, lengths=like.row_lengths(), row_splits_dtype=like.row_splits.dtype
    )


def require(condition: Tensor, message: str, then: Tensor) -> Tensor:
    """Returns `then`, or raises if `condition` is false. Compiled by XLA or JAX, it cannot."""
    if on_tensorflow() and not tf.executing_eagerly():
        with tf.control_dependencies([tf.debugging.Assert(condition, [message])]):
            return tf.identity(then)
    try:
        holds = bool(condition)
    except TypeError:  # a JAX tracer has no value yet
        return then
    if not holds:
        raise ValueError(message)
    return then


def scan(
    step: Callable[[Tensor, Nest, list[Tensor]], tuple[Nest, list[Tensor]]],
    state: Nest,
    sequences: list[Tensor],
    output_dtypes: list[str],
) -> tuple[Nest, list[Tensor]]:
    """Runs `step(t, state, inputs) -> (state, outputs)` along axis 1, and stacks the outputs."""
    length = ops.shape(sequences[0])[1]
    if not on_tensorflow() or tf.executing_eagerly():
        steps = []
        for t, inputs in enumerate(zip(*(ops.unstack(x, axis=1) for x in sequences), strict=True)):
            state, outputs = step(t, state, list(inputs))
            steps.append(outputs)
        return state, [ops.stack(column, axis=1) for column in zip(*steps, strict=True)]

    # Reading from arrays, not slicing: a slice's gradient is as large as the whole sequence.
    sources = [tf.TensorArray(x.dtype, length).unstack(ops.swapaxes(x, 0, 1)) for x in sequences]

    def body(t: Tensor, old: Nest, arrays: list[Any]) -> tuple[Tensor, Nest, list[Any]]:
        new, outputs = step(t, old, [source.read(t) for source in sources])
        new = tree.map_structure(lambda x, like: tf.ensure_shape(x, like.shape), new, old)
        return t + 1, new, [array.write(t, x) for array, x in zip(arrays, outputs, strict=True)]

    _, state, arrays = tf.while_loop(
        lambda t, *_: t < length,
        body,
        (0, state, [tf.TensorArray(dtype, length) for dtype in output_dtypes]),
        maximum_iterations=length,  # XLA needs it to size the backward pass's storage
    )
    return state, [ops.swapaxes(array.stack(), 0, 1) for array in arrays]
