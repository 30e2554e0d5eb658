"""What `keras_masks=True` means: Keras's treatment of masks, on which a trained model may rely.

Keras takes masks of any dtype, leaves the vectors at padded positions as they are, erases the
masks on its inputs, and mostly gives a query that can read nothing the mean of all the values.
"""

import functools
from collections.abc import Callable
from typing import Any

from keras import ops

from keras_attention._arguments import inputs
from keras_attention._arguments.axes import is_grid, split_axes
from keras_attention._arguments.options import QueryOptions
from keras_attention._backend.keras_private import get_keras_mask, set_keras_mask
from keras_attention._backend.modes import is_ragged
from keras_attention._backend.tensors import Tensor, as_tensor, dtype_of, static_shape
from keras_attention._core.masks import all_of
from keras_attention._core.modifiers import Mask
from keras_attention._hooks.tap import ASKED_BY_LISTENER

INPUTS, MASKS = ("query", "value", "key"), ("query_mask", "value_mask", "key_mask")


def read(layer: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Converts a call's arguments, which are by name, from Keras's forms to ours."""
    given = dict.fromkeys((*INPUTS, *MASKS, "attention_mask")) | given
    if layer._erases_masks:
        given["query_mask"] = get_keras_mask(given["query"])
        # An input that needs a cast keeps its mask, as Keras erases that of the cast copy only.
        for x in map(given.get, INPUTS):
            if x is not None and dtype_of(x) == layer.compute_dtype:
                set_keras_mask(x, None)
    pairs, *masks = (
        None if given[name] is None else ops.cast(as_tensor(given[name]), "bool")
        for name in ("attention_mask", *MASKS)
    )
    if is_grid(given["query"].shape):
        # Keras lays padding masks along the last axis of a grid, whichever it attends over.
        spread = zip(masks, (-1, -2, -2), strict=True)
        pairs = all_of(pairs, *(ops.expand_dims(x, axis) for x, axis in spread if x is not None))
        masks = [None] * 3
    _, along = split_axes(layer.attention_axes, len(given["value"].shape))
    while pairs is not None and len(pairs.shape) <= 2 * len(along):
        pairs = ops.expand_dims(pairs, 0)
    given |= dict(zip(MASKS, masks, strict=True), attention_mask=pairs)
    if given["key"] is given["value"]:
        given["key"] = None
    return for_whole_batch(given)


def for_whole_batch(given: dict[str, Any]) -> dict[str, Any]:
    """Repeats each input or mask whose batch size is 1, as Keras allows for a learned memory."""
    tensors = {name: given[name] for name in (*INPUTS, *MASKS) if given[name] is not None}
    sizes = {x.shape[0] for x in tensors.values()}
    is_self = given["value"] is given["query"] and given["key"] is None
    if (len(sizes) == 1 and (is_self or None not in sizes)) or any(
        map(is_ragged, tensors.values())
    ):
        return given
    batch = next((n for n in sizes if n not in (1, None)), None)
    if batch is None:  # which of them is 1 may be known only when the graph runs
        batches = [ops.shape(x)[0] for x in tensors.values() if x.shape[0] != 1]
        batch = functools.reduce(ops.maximum, batches)
    return given | {
        name: ops.broadcast_to(x, (batch, *ops.shape(x)[1:]))
        for name, x in tensors.items()
        if x.shape[0] in (1, None)
    }


def attend(layer: Any, given: dict[str, Any], call: Callable[..., Any]) -> Any:
    """Attends over sequences. The projections never see the padding masks, so none is zeroed."""
    if layer.sliding_window is None and all(given[x] is None for x in (*MASKS, "attention_mask")):
        return call(**given)
    for name, x in zip(MASKS, ("query", "value", "value"), strict=True):
        inputs.check_padding_mask(name, given[name], static_shape(given[x]))
    options, query_mask = QueryOptions.among(given), given["query_mask"]
    # Keras's fused path gives an empty row the mean. Its other path gives zeros, as ours does.
    wanted = options.return_attention_scores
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

    prepared = layer.prepare(given["value"], given["key"], True, positions=options.positions)
    prepared = prepared._replace(mask=all_of(prepared.mask, given["value_mask"], given["key_mask"]))
    unmasked = options._replace(query_mask=True)._asdict()
    return layer.attend(given["query"], prepared, attention_fn=attention_fn, **unmasked)


def mix_or_mean(attend: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Attends, but gives a query that has no keys the mean of the values.

    An extra column of ones in the values finds those queries: its mix is 0 for them, and else 1.
    """
    mix, weights = attend(query, key, ops.concatenate([value, ops.ones_like(value[..., :1])], -1))
    mean = ops.repeat(ops.mean(value, axis=2, keepdims=True), query.shape[1] // key.shape[1], 1)
    return ops.where(mix[..., -1:] > 0.5, mix[..., :-1], mean), weights
