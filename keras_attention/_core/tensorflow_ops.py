"""What `keras.ops` lacks: backends, ragged tensors, graph modes, replicas and run-time errors."""

from typing import Any

import keras
import tensorflow as tf
from keras import tree
from tensorflow.python.eager import record

from keras_attention._core.tensors import Nest, Tensor


def on_tensorflow() -> bool:
    return bool(keras.backend.backend() == "tensorflow")


def on_jax() -> bool:
    return bool(keras.backend.backend() == "jax")


def is_traced() -> bool:
    """Whether TensorFlow is building a graph."""
    return on_tensorflow() and not tf.executing_eagerly()


def is_for_xla() -> bool:
    """Whether XLA is to compile what is being traced."""
    return on_jax() or tf.__internal__.get_enclosing_xla_context() is not None


def is_abstract(tensors: Nest) -> bool:
    """Whether the caller, which has these tensors, is being traced by any backend."""
    if not on_jax():
        return is_traced()
    import jax

    return any(isinstance(x, jax.core.Tracer) for x in tree.flatten(tensors))


def is_taped() -> bool:
    """Whether a `tf.GradientTape` is recording. One may yet differentiate a finished graph."""
    return bool(record.could_possibly_record())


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
