"""What an export of a step does differently, so that LiteRT's converter keeps its weights small."""

import contextlib
from collections.abc import Iterator
from typing import Any

from keras import layers, ops

from keras_attention._backend.modes import is_traced, tf
from keras_attention._backend.portable import with_shape
from keras_attention._backend.tensors import Tensor
from keras_attention._hooks.patching import intercepting
from keras_attention._search.exporting import exporting


@contextlib.contextmanager
def exporting_for_devices(has_a_loop: bool) -> Iterator[None]:
    with exporting(takes_strings=False), intercepting(tf, "matmul", multiply_as_floats):
        apart = intercepting(layers.Embedding, "call", look_up_in_a_branch)
        with apart if has_a_loop else contextlib.nullcontext():
            yield


def look_up_in_a_branch(call: Any, embedding: Any, ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Where a loop and the code before it read one table, the converter dequantizes all of it.

    A lookup in a branch of its own reads the int8 table. The other branch is for no ids at all.
    """
    if not is_traced() or args or kwargs or not isinstance(ids, tf.Tensor):
        return call(embedding, ids, *args, **kwargs)

    def nothing() -> Tensor:
        return ops.zeros((*ops.shape(ids), embedding.output_dim), embedding.compute_dtype)

    found = tf.cond(tf.size(ids) > 0, lambda: call(embedding, ids), nothing)
    return with_shape(found, (*ids.shape, embedding.output_dim))


def multiply_as_floats(matmul: Any, a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """LiteRT has no product of plain int8 tensors, which the layers of `quantize` compute."""
    if not (is_traced() and kwargs.get("output_type") and getattr(b, "dtype", None) == tf.int8):
        return matmul(a, b, *args, **kwargs)
    dtype = kwargs.pop("output_type")
    # Without the halving, the converter would take the casts back into the product.
    halves = matmul(tf.cast(a, tf.float32) / 2, tf.cast(b, tf.float32), *args, **kwargs)
    return tf.cast(2 * halves, dtype)
