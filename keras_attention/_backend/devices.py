"""Where a call runs, and integer operations that stay on a GPU.

TensorFlow keeps int32 for shapes: its arithmetic and comparisons run on the host, and a large
tensor would cross there and back.
"""

from collections.abc import Callable

import numpy as np
from keras import ops

from keras_attention._backend.modes import (
    is_being_saved,
    is_for_xla,
    on_jax,
    on_tensorflow,
    on_torch,
    tf,
)
from keras_attention._backend.tensors import Tensor, dtype_of, to_numpy

ERRORS_IN_A_MODEL = 30  # times the error of one product


def device_of(x: Tensor) -> str:
    """The kind of device that is to compute with x, as the backend names it: "cpu", "gpu"…."""
    if on_tensorflow():
        kinds = [device.device_type.lower() for device in tf.config.list_logical_devices()]
        accelerator = next((kind for kind in kinds if kind != "cpu"), None)
        return "cpu" if accelerator is None else requested_device() or accelerator
    if on_jax():
        import jax

        chosen = jax.config.jax_default_device  # a device, a platform's name, or None
        return str(getattr(chosen, "platform", chosen) or jax.default_backend())
    return str(x.device.type) if on_torch() else "cpu"


def requested_device() -> str | None:
    """That of the nearest `tf.device`. Without one, a SavedModel must suit a server's CPU."""
    from tensorflow.python.eager import context

    names, graph = [], tf.compat.v1.get_default_graph()
    while hasattr(graph, "outer_graph"):  # a function's or a loop's graph has only its own scopes
        names.append(graph.create_op("NoOp", [], []).device)
        graph = graph.outer_graph
    names += [context.context().device_name, "/CPU:0" if is_being_saved() else ""]
    kinds = (tf.DeviceSpec.from_string(name).device_type for name in names)
    return next((kind.lower() for kind in kinds if kind), None)


def on_accelerator(x: Tensor) -> bool:
    return device_of(x) != "cpu"


def can_update_by_scatter(x: Tensor) -> bool:
    """Outside XLA, TensorFlow's GPU kernels scatter 16-bit floats into zeros, but not into x."""
    is_half = dtype_of(x) in ("float16", "bfloat16")
    return not (on_tensorflow() and is_half and on_accelerator(x)) or is_for_xla()


def device_rounding() -> float:
    """How far two ways to compute one thing in float32 may differ here, relative to its size.

    By default an NVIDIA GPU rounds the factors of a product to TF32, and a TPU to bfloat16. Users
    can change that at any time, so it is measured.
    """
    a, b = np.random.default_rng(0).standard_normal((2, 128, 128), "float32")
    exact = a.astype("float64") @ b
    found = to_numpy(ops.matmul(ops.convert_to_tensor(a), ops.convert_to_tensor(b)))
    return float(ERRORS_IN_A_MODEL * np.abs(found - exact).max() / np.abs(exact).max())


def comparable(x: Tensor) -> Tensor:
    """A row or a column of integers, which is about to meet all the others in a matrix."""
    return ops.cast(x, "int64") if on_tensorflow() and on_accelerator(x) else x


def wrapping(operation: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """A sum or a product of int32, whose bits are the same if taken as unsigned."""
    if not on_tensorflow():
        with np.errstate(over="ignore"):  # on the NumPy backend
            return operation(x, y)
    return tf.bitcast(operation(unsigned(x), unsigned(y)), tf.int32)


def is_at_least(x: Tensor, least: int) -> Tensor:
    """For int32."""
    if not on_tensorflow():
        return x >= least
    return unsigned(x) + 2**31 >= least + 2**31


def unsigned(x: Tensor) -> Tensor:
    return tf.constant(x, tf.uint32) if isinstance(x, int) else tf.bitcast(x, tf.uint32)
