"""Where a call runs, and integer operations that stay on a GPU.

TensorFlow keeps int32 for shapes: its arithmetic and comparisons run on the host, and a large
tensor would cross there and back.
"""

from collections.abc import Callable

from keras import ops

from keras_attention._core.tensorflow_ops import on_jax, on_tensorflow, tf
from keras_attention._core.tensors import Tensor


def on_accelerator(x: Tensor) -> bool:
    """Whether a GPU or a TPU is to compute with x."""
    if on_tensorflow():
        return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())
    if on_jax():
        import jax

        return bool(jax.default_backend() != "cpu")
    return bool(x.device.type != "cpu")


def comparable(x: Tensor) -> Tensor:
    """A row or a column of integers, which is about to be compared with all the others."""
    return ops.cast(x, "int64") if on_tensorflow() and on_accelerator(x) else x


def wrapping(operation: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """A sum or a product of int32, whose bits are the same if taken as unsigned."""
    if not on_tensorflow():
        return operation(x, y)
    return tf.bitcast(operation(unsigned(x), unsigned(y)), tf.int32)


def is_at_least(x: Tensor, least: int) -> Tensor:
    """For int32."""
    if not on_tensorflow():
        return x >= least
    return unsigned(x) + 2**31 >= least + 2**31


def unsigned(x: Tensor) -> Tensor:
    return tf.constant(x, tf.uint32) if isinstance(x, int) else tf.bitcast(x, tf.uint32)
