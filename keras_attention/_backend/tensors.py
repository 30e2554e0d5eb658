"""Types, dtypes and shapes."""

from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops

Tensor: TypeAlias = Any
Nest: TypeAlias = Any
Shape: TypeAlias = tuple[int | None, ...]


def dtype_of(x: Tensor) -> str:
    return str(keras.backend.standardize_dtype(x.dtype))


def is_floating(x: Tensor) -> bool:
    return "float" in dtype_of(x)


def wide_dtype(dtype: str) -> str:
    """The dtype of scores and weights: never narrower than float32."""
    return "float64" if dtype == "float64" else "float32"


def widen(x: Tensor) -> Tensor:
    return ops.cast(x, wide_dtype(dtype_of(x)))


def as_tensor(x: Any) -> Tensor:
    """Converts arrays and lists, and leaves symbolic tensors alone."""
    # By the attributes of Keras's, PyTorch's, TensorFlow's, and SciPy's or JAX's sparse types.
    is_sparse = getattr(x, "sparse", None) is True or getattr(x, "is_sparse", None) is True
    if is_sparse or hasattr(x, "dense_shape") or hasattr(x, "todense"):
        raise ValueError(
            "Masks, biases and ids must be dense: convert yours with `tf.sparse.to_dense`, or its "
            "`todense`. For a pattern over a long sequence, `sliding_window`, `segment_ids` or a "
            f"`PositionBias` need no matrix. Received: a sparse {type(x).__name__}"
        )
    tensor = x if isinstance(x, keras.KerasTensor) else ops.convert_to_tensor(x)
    is_narrowed = isinstance(x, np.ndarray) and x.dtype == "int64" and dtype_of(tensor) == "int32"
    if is_narrowed and np.any(x != x.astype("int32")):
        raise ValueError(f"Integers must fit int32, to which JAX would wrap them. Received: {x!r}")
    return tensor


def as_int32(x: np.ndarray) -> Tensor:
    return ops.convert_to_tensor(x.astype("int32"))


def to_numpy(x: Any) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(x) if ops.is_tensor(x) else x)


def to_floats(x: Any) -> np.ndarray:
    """A tensor, array or list as an array of float32 or wider."""
    array = to_numpy(x)
    return array if array.dtype in (np.float32, np.float64) else array.astype(float)


def constant(value: float, like: Tensor) -> Tensor:
    """A scalar in `like`'s dtype. `keras.ops` would round a bare float to float32."""
    return ops.convert_to_tensor(value, dtype_of(like))


def dynamic_shape(x: Tensor) -> tuple[Tensor, ...]:
    """`ops.shape`, without the operation that it runs even if every size is known."""
    return tuple(x.shape if all(isinstance(n, int) for n in x.shape) else ops.shape(x))


def static_shape(x: Any) -> Shape:
    """With None for unknown sizes. x may also be an array or a list."""
    return tuple((x if hasattr(x, "shape") else as_tensor(x)).shape)


def infer_shapes(function: Callable[..., Nest], *specs: Any) -> Nest:
    """What `function` would return for these `KerasTensor`s, as such. Nothing is computed."""

    class Inferred(keras.Operation):
        def call(self, *tensors: Tensor) -> Nest:
            return function(*tensors)

    return Inferred().compute_output_spec(*specs)


def smaller(a: Tensor, b: Tensor) -> Tensor:
    """Of two sizes. The result stays a Python integer, which a static shape needs, if both are."""
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else ops.minimum(a, b)


def sizes_differ(a: int | None, b: int | None) -> bool:
    """Whether two axis sizes are both known, and unequal."""
    return a is not None and b is not None and a != b


def same_shape(a: Shape | None, b: Shape | None) -> bool:
    """As far as both are known. None stands for no tensor."""
    if a is None or b is None:
        return a is b
    return len(a) == len(b) and not any(map(sizes_differ, a, b))


def broadcasts_to(shape: Shape, full: Shape) -> bool:
    """As far as both are known."""
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and not any(n != 1 and sizes_differ(n, m) for n, m in pairs)
