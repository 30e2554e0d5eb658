"""Products of a few rows with a large matrix, in the forms that XLA runs quickly on a CPU.

A decode step is mostly such products, and they stand in the layers' own code. Left alone, XLA
copies the whole matrix into another layout for each, which takes longer than the product.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from keras_attention._backend.devices import on_accelerator
from keras_attention._backend.modes import computed_once, is_for_xla, is_taped, is_traced, tf
from keras_attention._backend.operations import Intercepting
from keras_attention._backend.tensors import Tensor

MOST_ROWS = 32
LEAST_WEIGHTS = 2**16
LEAST_SLICE = 128  # of a matrix's rows
# A transposed copy pays for itself after some 30 steps, and takes as much memory as its matrix.
LEAST_STEPS, MOST_COPIED_WEIGHTS = 64, 2**28
MAY_COPY = contextvars.ContextVar("may_copy", default=False)


@contextlib.contextmanager
def products_of_few_rows(intercepting: Intercepting) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if is_traced() and is_for_xla() and not is_taped() and not on_accelerator(None):
            from tensorflow.python.ops import gen_math_ops

            for name in ("mat_mul", "batch_mat_mul_v2", "batch_mat_mul_v3"):
                stack.enter_context(intercepting(gen_math_ops, name, product))
        yield


def is_worth_copying(weights: list[Any], steps: Any) -> bool:
    """Whether to set `MAY_COPY` around a loop of up to `steps` turns, inside `hoisting`."""
    is_long = isinstance(steps, int) and steps >= LEAST_STEPS
    return is_long and sum(math.prod(x.shape) for x in weights) <= MOST_COPIED_WEIGHTS


def product(multiply: Any, x: Tensor, matrix: Tensor, *args: Any, **options: Any) -> Tensor:
    """Takes the place of TensorFlow's own `multiply`, whose two flags say what to transpose."""
    flags = ("transpose_a", "transpose_b") if "transpose_a" in options else ("adj_x", "adj_y")
    if args or options.get(flags[0]) or not has_few_rows(x, matrix):
        return multiply(x, matrix, *args, **options)
    is_transposed = bool(options.pop(flags[1], False))
    if is_a_transpose(matrix):  # as a tied embedding's table is
        matrix, is_transposed = matrix.op.inputs[0], not is_transposed
    multiply, rows = functools.partial(multiply, **options), tf.reshape(x, (-1, x.shape[-1]))
    count = rows.shape[0]
    if x.dtype == tf.int8:  # for a single row, XLA would widen the matrix to int32
        rows = tf.pad(rows, ((0, int(count == 1)), (0, 0)))
        result = multiply(rows, matrix, **{flags[1]: is_transposed})[:count]
    elif is_transposed:
        result = with_matrix_on_the_left(multiply, rows, matrix)
    elif count > 1 and (table := transposed_before_the_loop(matrix)) is not None:
        result = with_matrix_on_the_left(multiply, rows, table)
    else:
        result = in_slices(multiply, rows, matrix)
    return tf.reshape(result, (*x.shape[:-1], -1))


def transposed_before_the_loop(matrix: Tensor) -> Tensor | None:
    """None unless `hoisting` moves the transpose out of the loop, as it does for a weight."""
    if not MAY_COPY.get() or matrix.dtype != tf.float32:
        return None
    table = tf.transpose(matrix)
    return None if table.graph is tf.compat.v1.get_default_graph() else computed_once(table)


def with_matrix_on_the_left(multiply: Callable[..., Tensor], rows: Tensor, table: Tensor) -> Tensor:
    """rows @ tableᵀ. XLA copies only the right operand, and would swap the two if it could."""
    columns = multiply(table, computed_once(tf.transpose(rows)))
    # Without the extra axis, TensorFlow 2.19 may fold the transpose into a product it cannot run.
    return tf.transpose(computed_once(columns[None]), (0, 2, 1))[0]


def in_slices(multiply: Callable[..., Tensor], rows: Tensor, matrix: Tensor) -> Tensor:
    """rows @ matrix. A single row's is a sum over slices, whose copies stay in the CPU's cache."""
    count, depth = rows.shape
    parts = next((n for n in range(depth // LEAST_SLICE, 1, -1) if depth % n == 0), 1)
    if count > 1 or parts == 1 or rows.dtype != tf.float32:
        return multiply(rows, matrix)
    products = tf.reshape(rows, (parts, 1, -1)) @ tf.reshape(matrix, (parts, depth // parts, -1))
    return tf.reduce_sum(products, axis=0)


def has_few_rows(x: Tensor, matrix: Tensor) -> bool:
    if not (x.shape.is_fully_defined() and matrix.shape.is_fully_defined()):
        return False
    is_large = len(matrix.shape) == 2 and math.prod(matrix.shape) >= LEAST_WEIGHTS
    return is_large and 0 < math.prod(x.shape[:-1]) <= MOST_ROWS and not x.dtype.is_complex


def is_a_transpose(matrix: Tensor) -> bool:
    if not tf.is_symbolic_tensor(matrix) or matrix.op.type != "Transpose":
        return False
    order = tf.get_static_value(matrix.op.inputs[1])
    return order is not None and [*order] == [1, 0]
