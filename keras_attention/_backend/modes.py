"""What `keras.ops` lacks: backends, ragged tensors, graph modes, replicas and run-time errors."""

import importlib
from typing import Any

import keras
from keras import tree

from keras_attention._backend.extras import import_extra
from keras_attention._backend.tensors import Nest, Tensor


def on_tensorflow() -> bool:
    return bool(keras.backend.backend() == "tensorflow")


def on_jax() -> bool:
    return bool(keras.backend.backend() == "jax")


def on_torch() -> bool:
    return bool(keras.backend.backend() == "torch")


def in_nnx_mode() -> bool:
    """In Keras's NNX mode, no attribute of a layer may be set while JAX traces it."""
    return on_jax() and bool(getattr(keras.config, "is_nnx_enabled", bool)())  # 3.10 lacks it


class TensorFlowOnDemand:
    """Under another backend only tokenizers and exports need TensorFlow, so it may be absent."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `inspect`, `doctest` and `copy` look for such names
            raise AttributeError(name)
        return getattr(import_extra("tensorflow", "text"), name)


tf: Any = importlib.import_module("tensorflow") if on_tensorflow() else TensorFlowOnDemand()


def is_eager(x: Tensor) -> bool:
    """Whether TensorFlow is computing with x one operation at a time."""
    return on_tensorflow() and isinstance(x, tf.Tensor) and tf.executing_eagerly()


def is_traced() -> bool:
    """Whether TensorFlow is building a graph."""
    return on_tensorflow() and not tf.executing_eagerly()


def is_for_xla() -> bool:
    """Whether XLA is to compile what is being traced."""
    if not on_tensorflow():
        return on_jax()
    return tf.__internal__.get_enclosing_xla_context() is not None


def is_being_saved() -> bool:
    """Whether the graph that is being traced is for a SavedModel."""
    if not is_traced():
        return False
    from tensorflow.python.saved_model import save_context

    return bool(save_context.in_save_context())


def computed_once(x: Tensor) -> Tensor:
    """XLA then keeps x as it is, and merges it with no operation that reads it."""
    if on_jax():
        import jax

        return jax.lax.optimization_barrier(x)
    if not is_for_xla():
        return x
    from tensorflow.compiler.tf2xla.python import xla

    return xla.optimization_barrier(x)[0]


def allow_xla_later(result: Tensor) -> None:
    """Lets XLA compile the loop that gave `result`, even though it was traced for a plain graph.

    XLA must know the sizes that a loop's body reads from outside. TensorFlow passes them in only
    for a loop that was traced for XLA, but a cached or saved graph may be compiled afterwards.
    """
    if is_traced():
        loop = result.op if "While" in result.op.type else result.op.inputs[0].op
        loop._set_attr("_xla_propagate_compile_time_consts", tf.compat.v1.AttrValue(b=True))


def is_abstract(tensors: Nest) -> bool:
    """Whether the caller, which has these tensors, is being traced by any backend."""
    if not on_jax():
        return is_traced()
    import jax

    return any(isinstance(x, jax.core.Tracer) for x in tree.flatten(tensors))


def is_taped() -> bool:
    """Whether a `tf.GradientTape` is recording. One may yet differentiate a finished graph."""
    from tensorflow.python.eager import record

    return bool(record.could_possibly_record())


def random_seed(ignore_global_seed: bool = False) -> Tensor:
    """A SavedModel keeps the global seed, and would then repeat its draws at every load."""
    most = 2**31 - 1
    if not on_tensorflow():
        return keras.random.randint((), 0, most)
    if ignore_global_seed:
        return tf.raw_ops.RandomUniformInt(shape=tf.zeros((0,), tf.int32), minval=0, maxval=most)
    # Keras's global generator is a variable, which a user's own SavedModel would lack.
    return tf.random.uniform((), 0, most, tf.int32)


def mean_of_replicas(x: Tensor) -> Tensor:
    """Replicas cannot meet inside a `tf.function` that each of them calls. There it is x itself."""
    if replica_id() is None:
        return x
    try:
        return tf.distribute.get_replica_context().all_reduce("MEAN", x)
    except RuntimeError:
        return x


def replica_id() -> Tensor | None:
    """This replica's number, if `tf.distribute` runs several."""
    replica = tf.distribute.get_replica_context() if on_tensorflow() else None
    if replica is None or replica.num_replicas_in_sync == 1:
        return None
    return replica.replica_id_in_sync_group


def is_ragged(x: Any) -> bool:
    if isinstance(x, keras.KerasTensor):
        return bool(getattr(x, "ragged", False))
    return on_tensorflow() and isinstance(x, tf.RaggedTensor)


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
        if is_for_xla():  # which would drop the assertion, and log a warning for each
            return then
        with tf.control_dependencies([tf.debugging.Assert(condition, [message])]):
            return tf.identity(then)
    try:
        holds = bool(condition)
    except TypeError:  # a JAX tracer has no value yet
        return then
    if not holds:
        raise ValueError(message)
    return then
