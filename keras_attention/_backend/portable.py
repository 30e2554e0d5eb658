"""Simple operations, spelled so that LiteRT, ONNX and XLA can all take them."""

import math
import string
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_attention._backend.modes import is_eager, on_tensorflow, tf
from keras_attention._backend.tensors import Shape, Tensor, constant, dtype_of, widen


def select(mask: Tensor, x: Tensor, other: Tensor | None = None) -> Tensor:
    """x where the mask is True, and else `other` or zeros. Either side may hold NaN or infinity.

    tf2onnx rewrites a selection as products, which spread NaN, unless it tests for NaN. In LiteRT's
    int8 that test never holds, so x stays as it is, and finite.
    """
    is_hidden = ops.isnan(ops.where(mask, 0.0, math.nan))
    return ops.where(is_hidden, constant(0.0, x) if other is None else other, x)


def is_minus_infinity(x: Tensor) -> Tensor:
    # Not by comparing with -inf, which LiteRT's converter turns into the lowest finite number.
    return ops.less(x, constant(float(np.finfo(dtype_of(x)).min), x))


def is_possible(log_probs: Tensor) -> Tensor:
    """Above -inf, also where the converter has made that finite."""
    return log_probs > -1e30


def minus_infinity(like: Tensor, counter: Tensor) -> Tensor:
    """LiteRT's converter makes the constant finite. A product with a loop's counter overflows."""
    return constant(-math.inf, like) * ops.cast(2 + counter, dtype_of(like))


def softmax(logits: Tensor) -> Tensor:
    # `ops.softmax` warns about an axis of size 1, and a single key is no mistake here.
    if logits.shape[-1] in (0, 1):
        return ops.exp(logits - logits)
    return ops.softmax(logits, axis=-1)


def argmax(x: Tensor) -> Tensor:
    """Of the last axis, in int32. Keras's tells -0 from 0 by bit operations that LiteRT lacks."""
    return ops.cast((tf.argmax if on_tensorflow() else ops.argmax)(x, axis=-1), "int32")


def per_key(x: Tensor) -> Tensor:
    """(batch, keys) to (batch, 1, 1, keys). Not by indexing, which LiteRT lacks for booleans."""
    return ops.expand_dims(ops.expand_dims(x, 1), 1)


def per_query(x: Tensor) -> Tensor:
    """(batch, queries) to (batch, 1, queries, 1)."""
    return ops.expand_dims(ops.expand_dims(x, 1), 3)


def project(x: Tensor, kernel: Tensor, bias: Tensor | None = None, axes: int = 1) -> Tensor:
    """The last `axes` of x against the first of `kernel`, in x's dtype, by one 2-D product.

    In a graph an einsum is slower, and XLA cannot compile a tensordot's gradient inside a loop.
    """
    if is_eager(x):  # where each reshape takes longer
        given, made = "abcdefgh"[:axes], "ijklmnopqrstuvwxyz"[: len(kernel.shape) - axes]
        # Not "...", which broadcasts the kernel: with oneDNN, TensorFlow 2.19 gets that wrong.
        kept = string.ascii_uppercase[: len(x.shape) - axes]
        y = tf.einsum(f"{kept}{given},{given}{made}->{kept}{made}", x, tf.cast(kernel, x.dtype))
        return y if bias is None else with_bias(y, bias)
    width, dtype = math.prod(kernel.shape[:axes]), dtype_of(x)
    leading = ops.shape(x)[:-axes]
    matrix = ops.cast(kernel, dtype)
    matrix = matrix if len(matrix.shape) == axes + 1 == 2 else ops.reshape(matrix, (width, -1))
    y = ops.matmul(ops.reshape(x, (math.prod(leading), width)), matrix)
    if bias is not None:
        y = with_bias(y, ops.reshape(bias, (-1,)))
    return ops.reshape(y, (*leading, *kernel.shape[axes:]))


def with_bias(y: Tensor, bias: Tensor) -> Tensor:
    """The bias's gradient is a sum over all positions, which needs more than 16 bits."""
    dtype = dtype_of(y)
    if dtype not in ("float32", "float64"):
        return ops.cast(with_bias(widen(y), bias), dtype)
    # In a graph, `ops.add` makes an operation that is fused with the product before it.
    return y + ops.cast(bias, dtype) if is_eager(y) else ops.add(y, ops.cast(bias, dtype))


def matmul_transposed(x: Tensor, y: Tensor) -> Tensor:
    """Of rank 4. A graph's optimizer spares the transposing, and eagerly this does."""
    if is_eager(x):
        return tf.matmul(x, y, transpose_b=True)
    return ops.matmul(x, ops.transpose(y, (0, 1, 3, 2)))


def places(length: Tensor) -> Tensor:
    """(1, length): 0, 1, 2…."""
    return ops.expand_dims(ops.arange(length, dtype="int32"), 0)


def pick(x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """Each example's own `indices`, (batch, n), along an axis. x may be one example for all."""
    x = ops.moveaxis(x, axis, 1)
    batch, length, *rest = ops.shape(x)
    starts = ops.arange(ops.shape(indices)[0], dtype="int32") % batch * length
    rows = ops.reshape(x, (batch * length, *rest))
    return ops.moveaxis(ops.take(rows, ops.expand_dims(starts, 1) + indices, axis=0), 1, axis)


def with_shape(x: Tensor, shape: Any) -> Tensor:
    """Restores a static shape that inference lost. `ensure_shape` adds an op that LiteRT lacks."""
    x.set_shape(shape)
    return x


def known(shape: tuple[Tensor, ...]) -> Shape:
    return tuple(n if isinstance(n, int) else None for n in shape)


class Rows(NamedTuple):
    """Storage that a loop fills, one row a step.

    Not a `TensorArray`, which takes no shape at run time: LiteRT needs one. ONNX needs that
    nothing reads a row inside the loop.
    """

    count: Tensor
    shape: tuple[Tensor, ...]  # of one row
    dtype: Any

    def reserve(self) -> Tensor:
        return tf.raw_ops.TensorListReserve(num_elements=self.count, **self._element())

    @staticmethod
    def write(handle: Tensor, index: Tensor, row: Tensor) -> Tensor:
        return tf.raw_ops.TensorListSetItem(input_handle=handle, index=index, item=row)

    def stack(self, handle: Tensor) -> Tensor:
        count = self.count if isinstance(self.count, int) else -1
        stacked = tf.raw_ops.TensorListStack(
            input_handle=handle, num_elements=count, **self._element()
        )
        return with_shape(stacked, known((self.count, *self.shape)))

    def _element(self) -> dict[str, Any]:
        return {"element_shape": tf.stack(self.shape), "element_dtype": self.dtype}


class AppendedRows(Rows):
    """For XLA, and rows that come in order.

    Writing by index makes XLA's backward pass copy all the rows at every turn, in quadratic time.
    """

    def reserve(self) -> Tensor:
        return tf.raw_ops.EmptyTensorList(max_num_elements=self.count, **self._element())

    @staticmethod
    def write(handle: Tensor, index: Tensor, row: Tensor) -> Tensor:
        return tf.raw_ops.TensorListPushBack(input_handle=handle, tensor=row)
