"""Takes the gradient of a loop's weights once, after the loop, under TensorFlow's XLA.

For y = x @ weight, that gradient is the sum of xᵀ @ dy over all steps. A step has few rows, so one
product of all the steps' rows is much quicker than a product and a sum at every step.

A backward loop can hand rows out only as the gradient of something. So each product also reads a
row of zeros, its slot, and gives x and dy as that slot's "gradient". The slots are made from the
weight, by a function whose gradient is the one large product.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from keras_attention._backend.modes import is_for_xla, is_taped, is_traced, tf
from keras_attention._backend.operations import Intercepting
from keras_attention._backend.tensors import Tensor

LEAST_WEIGHTS = 2**14


def weight_gradients_after(like: Tensor, intercepting: Intercepting) -> Callable[[Tensor], Any]:
    """For a loop over `like`, (batch, steps, ...). Returns a context for each step t."""
    if not (is_traced() and is_for_xla() and is_taped()):
        return lambda t: contextlib.nullcontext()
    from tensorflow.python.ops import gen_math_ops

    own = functools.partial(product, tf.identity(like))  # which is of the loop's outer graph
    return lambda t: intercepting(gen_math_ops, "mat_mul", functools.partial(own, t))


def product(like: Tensor, t: Any, multiply: Any, x: Tensor, weight: Any, **options: Any) -> Tensor:
    """Takes the place of TensorFlow's own `multiply` at step `t`."""
    outer, here = like.graph, tf.compat.v1.get_default_graph()
    is_in_loop = here is getattr(t, "graph", None) and getattr(weight, "graph", None) is outer
    is_plain = not (options.get("transpose_a") or options.get("transpose_b"))
    if not (is_in_loop and is_plain and (weight.shape.num_elements() or 0) >= LEAST_WEIGHTS):
        return multiply(x, weight, **options)
    with outer.as_default():
        slots = slots_of(weight, *tf.unstack(tf.shape(like)[:2]))

    @tf.custom_gradient
    def handing_out_rows(x: Tensor, weight: Tensor, slot: Tensor) -> tuple[Tensor, Any]:
        def gradient(dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            # x nearly always has one row for each example, and then there are no other rows.
            batch, rows = tf.shape(like)[0], tf.concat([x, dy], axis=1)
            of_slot = tf.pad(rows, ((0, batch), (0, 0)))[:batch]
            of_others = tf.matmul(x[batch:], dy[batch:], transpose_a=True)
            return tf.matmul(dy, weight, transpose_b=True), of_others, of_slot

        return multiply(x, weight, **options), gradient

    return handing_out_rows(x, weight, slots.read(t))


def slots_of(weight: Tensor, batch: Tensor, steps: Tensor) -> Any:
    @tf.custom_gradient
    def zeros(weight: Tensor) -> tuple[Tensor, Any]:
        def gradient(rows: Tensor) -> Tensor:
            x, dy = tf.split(tf.reshape(rows, (-1, sum(weight.shape))), [*weight.shape], axis=1)
            return tf.matmul(x, dy, transpose_a=True)

        return tf.zeros((steps, batch, sum(weight.shape)), weight.dtype), gradient

    return tf.TensorArray(weight.dtype, steps).unstack(zeros(weight))
