"""What `keras.ops` lacks: ragged tensors, graph modes, replicas, run-time errors and a scan."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import ops, tree

from keras_attention._core.portable import Rows, with_shape
from keras_attention._core.tensors import Nest, Tensor


def on_tensorflow() -> bool:
    return bool(keras.backend.backend() == "tensorflow")


def is_traced() -> bool:
    """Whether TensorFlow is building a graph."""
    return on_tensorflow() and not tf.executing_eagerly()


def replica_id() -> Tensor | None:
    """This replica's number, if `tf.distribute` runs several."""
    replica = tf.distribute.get_replica_context() if on_tensorflow() else None
    if replica is None or replica.num_replicas_in_sync == 1:
        return None
    return replica.replica_id_in_sync_group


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
    if is_traced():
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
    output_specs: list[tuple[tuple[Tensor, ...], str]],
) -> tuple[Nest, list[Tensor]]:
    """Runs `step(t, state, inputs) -> (state, outputs)` along axis 1, and stacks the outputs.

    `output_specs` has the shape and the dtype of each output of one step.
    """
    length = ops.shape(sequences[0])[1]
    if not is_traced():
        steps = []
        for t, inputs in enumerate(zip(*(ops.unstack(x, axis=1) for x in sequences), strict=True)):
            state, outputs = step(t, state, list(inputs))
            steps.append(outputs)
        return state, [ops.stack(column, axis=1) for column in zip(*steps, strict=True)]

    # Reading from arrays, not slicing: a slice's gradient is as large as the whole sequence.
    sources = [tf.TensorArray(x.dtype, length).unstack(ops.swapaxes(x, 0, 1)) for x in sequences]

    stores = [Rows(length, shape, dtype) for shape, dtype in output_specs]

    def body(t: Tensor, old: Nest, handles: list[Any]) -> tuple[Tensor, Nest, list[Any]]:
        new, outputs = step(t, old, [source.read(t) for source in sources])
        new = tree.map_structure(lambda x, like: with_shape(x, like.shape), new, old)
        return t + 1, new, [Rows.write(h, t, x) for h, x in zip(handles, outputs, strict=True)]

    _, state, handles = tf.while_loop(
        lambda t, *_: t < length,
        body,
        (0, state, [store.reserve() for store in stores]),
        maximum_iterations=length,  # XLA needs it to size the backward pass's storage
    )
    return state, [ops.swapaxes(s.stack(h), 0, 1) for s, h in zip(stores, handles, strict=True)]
