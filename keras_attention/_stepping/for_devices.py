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
    with exporting(takes_strings=False), intercepting(tf, "matmul", multiply_in_a_batch):
        apart = intercepting(layers.Embedding, "call", look_up_in_a_branch)
        with apart if has_a_loop else contextlib.nullcontext():
            yield


def look_up_in_a_branch(call: Any, embedding: Any, ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Where a loop and the code before it read one table, the converter dequantizes all of it.

    So each lookup but the loop's, which has one token, gets a branch of its own. The other branch
    is for no ids at all.
    """
    if (
        not is_traced()
        or args
        or kwargs
        or not isinstance(ids, tf.Tensor)
        or ids.shape[-1:] == (1,)
    ):
        return call(embedding, ids, *args, **kwargs)

    def nothing() -> Tensor:
        return ops.zeros((*ops.shape(ids), embedding.output_dim), embedding.compute_dtype)

    found = tf.cond(tf.size(ids) > 0, lambda: call(embedding, ids), nothing)
    return with_shape(found, (*ids.shape, embedding.output_dim))


def multiply_in_a_batch(matmul: Any, a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The layers of `quantize` multiply plain int8 tensors, as LiteRT does only in a batch."""
    if not (is_traced() and getattr(b, "dtype", None) == tf.int8 and len(b.shape) == 2) or args:
        return matmul(a, b, *args, **kwargs)
    product = matmul(tf.reshape(a, (1, -1, b.shape[0])), tf.expand_dims(b, 0), **kwargs)
    return tf.reshape(product, (*ops.shape(a)[:-1], b.shape[1]))
