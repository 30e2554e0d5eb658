"""What `keras_masks=True` means: Keras's treatment of masks, on which a trained model may rely.

Keras takes masks of any dtype, leaves the vectors at padded positions as they are, erases the
masks on its inputs, and mostly gives a query that can read nothing the mean of all the values.
"""

import functools
from typing import Any

from keras import ops

from keras_attention._arguments import inputs
from keras_attention._arguments.axes import is_grid
from keras_attention._arguments.request import MemoryArguments, QueryArguments
from keras_attention._backend.keras_private import get_keras_mask, set_keras_mask
from keras_attention._backend.modes import is_ragged
from keras_attention._backend.tensors import Tensor, as_tensor, dtype_of, static_shape
from keras_attention._base.attention_base import AttentionBase
from keras_attention._core.masks import all_of
from keras_attention._core.modifiers import Mask
from keras_attention._hooks.tap import ASKED_BY_LISTENER


def take_masks(asked: QueryArguments, memory: MemoryArguments, dtype: str) -> QueryArguments:
    """Takes the query's Keras mask in place of `query_mask`, and erases the inputs' masks.

    An input that needs a cast keeps its mask, because Keras erases the mask of the cast copy only.
    """
    asked = asked._replace(query_mask=get_keras_mask(asked.query))
    for x in (asked.query, memory.value, memory.key):
        if x is not None and dtype_of(x) == dtype:
            set_keras_mask(x, None)
    return asked


def read_masks(
    asked: QueryArguments, memory: MemoryArguments, axes: int
) -> tuple[QueryArguments, MemoryArguments]:
    """Converts masks from Keras's forms to ours. `axes` is the number of attention axes."""
    pairs, queries, values, keys = (
        None if x is None else ops.cast(as_tensor(x), "bool")
        for x in (asked.attention_mask, asked.query_mask, memory.value_mask, memory.key_mask)
    )
    if is_grid(asked.query.shape):
        # Keras lays padding masks along the last axis of a grid, whichever it attends over.
        spread = zip((queries, values, keys), (-1, -2, -2), strict=True)
        pairs = all_of(pairs, *(ops.expand_dims(x, axis) for x, axis in spread if x is not None))
        queries = values = keys = None
    while pairs is not None and len(pairs.shape) <= 2 * axes:
        pairs = ops.expand_dims(pairs, 0)
    asked = asked._replace(attention_mask=pairs, query_mask=queries)
    return asked, memory._replace(value_mask=values, key_mask=keys)


def for_whole_batch(
    asked: QueryArguments, memory: MemoryArguments
) -> tuple[QueryArguments, MemoryArguments]:
    """Repeats each input or mask whose batch size is 1, as Keras allows for a learned memory."""
    given = [x for x in (asked.query, asked.query_mask, *memory) if x is not None]
    sizes = {x.shape[0] for x in given}
    is_self = memory.value is asked.query and (memory.key is None or memory.key is memory.value)
    if (len(sizes) == 1 and (is_self or None not in sizes)) or any(map(is_ragged, given)):
        return asked, memory
    batch = next((n for n in sizes if n not in (1, None)), None)
    if batch is None:  # which of them is 1 may be known only when the graph runs
        batch = functools.reduce(ops.maximum, [ops.shape(x)[0] for x in given if x.shape[0] != 1])

    def repeat(x: Tensor) -> Tensor:
        if x is None or x.shape[0] not in (1, None):
            return x
        return ops.broadcast_to(x, (batch, *ops.shape(x)[1:]))

    asked = asked._replace(query=repeat(asked.query), query_mask=repeat(asked.query_mask))
    key = None if memory.key is memory.value else memory.key
    return asked, MemoryArguments(*map(repeat, memory._replace(key=key)))


def attend(layer: Any, asked: QueryArguments, memory: MemoryArguments) -> Any:
    """Attends over sequences. The projections never see the padding masks, so none is zeroed."""
    query_mask, key_mask = asked.query_mask, memory.joined_mask()
    if all(x is None for x in (query_mask, key_mask, asked.attention_mask, layer.sliding_window)):
        return AttentionBase.call(layer, **asked.by_name(), **memory._asdict())
    inputs.check_padding_mask("query_mask", query_mask, static_shape(asked.query))
    # Keras's fused path gives an empty row the mean. Its other path gives zeros, as ours does.
    wanted = asked.return_attention_scores
    averages = not (layer.dropout or (wanted and wanted is not ASKED_BY_LISTENER))

    def attention_fn(
        attend: Any, query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        if query_mask is not None:
            is_real = ops.reshape(query_mask, (ops.shape(query)[0], 1, ops.shape(query)[2], 1))
            attend = attend._replace(modifiers=(Mask(is_real), *attend.modifiers))
        if averages and attend.sinks is None:  # a sink takes the weight of an empty row
            return mix_or_mean(attend, query, key, value)
        return attend(query, key, value)

    query, value, key = (
        x if get_keras_mask(x) is None else ops.copy(x) for x in (asked.query, *memory[:2])
    )
    prepared = AttentionBase.prepare(layer, value, key, positions=asked.positions)
    prepared = prepared._replace(mask=all_of(prepared.mask, key_mask))
    options = asked._replace(query=query, query_mask=None).by_name()
    return AttentionBase.attend(layer, prepared=prepared, attention_fn=attention_fn, **options)


def mix_or_mean(attend: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Attends, but gives a query that has no keys the mean of the values.

    An extra column of ones in the values finds those queries: its mix is 0 for them, and else 1.
    """
    mix, weights = attend(query, key, ops.concatenate([value, ops.ones_like(value[..., :1])], -1))
    mean = ops.repeat(ops.mean(value, axis=2, keepdims=True), query.shape[1] // key.shape[1], 1)
    return ops.where(mix[..., -1:] > 0.5, mix[..., :-1], mean), weights
