"""What `keras_masks=True` means: Keras's treatment of masks, on which a trained model may rely.

Keras takes masks of any dtype, leaves the vectors at padded positions as they are, erases the
masks on its inputs, and mostly gives a query that can read nothing the mean of all the values.
"""

from typing import Any

from keras import ops

from keras_attention._arguments.axes import is_grid
from keras_attention._arguments.request import Request, Source
from keras_attention._backend.keras_private import get_keras_mask, set_keras_mask
from keras_attention._backend.tensors import Tensor, as_tensor, dtype_of
from keras_attention._core.attention import attention
from keras_attention._core.masks import all_of


def take_masks(request: Request, source: Source, dtype: str) -> Request:
    """A named `query_mask` is ignored. Keras erases only a cast's mask, if it had to cast."""
    request = request._replace(query_mask=get_keras_mask(request.query))
    for x in (request.query, source.value, source.key):
        if x is not None and dtype_of(x) == dtype:
            set_keras_mask(x, None)
    return request


def read_masks(request: Request, source: Source, axes: int) -> tuple[Request, Source]:
    """Keras's forms of masks as ours. `axes` is the number of attention axes."""
    pairs, queries, values, keys = (
        None if x is None else ops.cast(as_tensor(x), "bool")
        for x in (request.attention_mask, request.query_mask, source.value_mask, source.key_mask)
    )
    if is_grid(request.query.shape):
        # Keras lays padding masks along the last axis of a grid, whichever it attends over.
        spread = zip((queries, values, keys), (-1, -2, -2), strict=True)
        pairs = all_of(pairs, *(ops.expand_dims(x, axis) for x, axis in spread if x is not None))
        queries = values = keys = None
    while pairs is not None and len(pairs.shape) <= 2 * axes:
        pairs = ops.expand_dims(pairs, 0)
    request = request._replace(attention_mask=pairs, query_mask=queries)
    return request, source._replace(value_mask=values, key_mask=keys)


def attention_or_mean(
    query: Tensor, key: Tensor, value: Tensor, **rules: Any
) -> tuple[Tensor, Tensor]:
    """A column of ones among the values mixes to 1, or to 0 where nothing was read."""
    ones = ops.ones_like(value[..., :1])
    mix, weights = attention(query, key, ops.concatenate([value, ones], axis=-1), **rules)
    mean = ops.repeat(ops.mean(value, axis=2, keepdims=True), query.shape[1] // key.shape[1], 1)
    return ops.where(mix[..., -1:] > 0.5, mix[..., :-1], mean), weights
