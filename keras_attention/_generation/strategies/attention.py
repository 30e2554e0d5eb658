"""Attention from a cache or from a prepared memory, for our layers and for Keras's."""

from typing import Any

import numpy as np
from keras import ops

from keras_attention._arguments.inputs import read_mask
from keras_attention._arguments.request import Request
from keras_attention._backend.keras_private import window_of
from keras_attention._backend.portable import per_key
from keras_attention._backend.tensors import Nest, Tensor, as_tensor, to_numpy
from keras_attention._base.cache import KeyValueCache, pick, write
from keras_attention._base.memory import PreparedMemory
from keras_attention._core.attention import attention
from keras_attention._core.heads import swap_heads_and_length, turn
from keras_attention._core.masks import all_of
from keras_attention._core.modifiers import Band, Mask
from keras_attention._core.positions import positions
from keras_attention._core.scores import DotProduct
from keras_attention._generation.step.sites import Site
from keras_attention._generation.strategies.general import Kept, Strategy, prolong
from keras_attention._hooks.tap import Call


def joined_mask(call: Call, *names: str) -> Tensor | None:
    masks = map(call.arguments.get, names)
    return all_of(*(ops.cast(x, "bool") for x in masks if x is not None))


def prepare(call: Call, offset: Tensor = None) -> PreparedMemory:
    given, mask = call.arguments, joined_mask(call, "value_mask", "key_mask")
    return call.layer.prepare(given["value"], given.get("key"), mask, key_offset=offset)


def attend(call: Call, memory: PreparedMemory, position: Tensor, **changes: Any) -> Any:
    request = Request.among(call.arguments)
    offset = (
        0 if request.query_offset is None else ops.cast(as_tensor(request.query_offset), "int32")
    )
    options = {**request._asdict(), "query_offset": position + offset, **changes}
    return call.layer.attend(options.pop("query"), memory, **options)


def pairs_of(mask: Any) -> Tensor | None:
    """An `attention_mask` in any form that Keras takes, as (batch, heads, queries, keys)."""
    if mask is None:
        return None
    mask = read_mask(mask)
    while len(mask.shape) < 4:
        mask = ops.expand_dims(mask, -3)
    return mask


def without_hidden(memory: PreparedMemory, attention_mask: Any) -> PreparedMemory:
    """A mask built by hand is taken as causal, and to hide from all what it hides from itself."""
    if (mask := pairs_of(attention_mask)) is None:
        return memory
    at = positions(ops.shape(memory.mask)[1])
    own = ops.any(ops.logical_and(mask, ops.equal(at, turn(at))), axis=(1, 2))
    return memory._replace(mask=ops.logical_and(memory.mask, own))


def hides_only_by_key(call: Call) -> bool:
    """Whether `without_hidden` is right about a mask. No rounding can hide a fault from this."""
    if (mask := pairs_of(call.arguments.get("attention_mask"))) is None:
        return True
    length = max(mask.shape[2:])
    mask = np.broadcast_to(to_numpy(mask), (*mask.shape[:2], length, length))
    back = np.subtract.outer(np.arange(length), np.arange(length))
    in_reach = (back >= 0) & (back < (window_of(call.layer) or length))
    real = np.diagonal(mask, axis1=2, axis2=3)
    return bool(np.all((mask == real[:, :, None]) | ~in_reach | ~real[..., None]))


def with_room(memory: PreparedMemory, capacity: Tensor) -> PreparedMemory:
    return PreparedMemory(
        *(prolong(x, axis, capacity) for x, axis in zip(memory, (2, 2, 1), strict=True))
    )


def with_new(memory: Nest, new: PreparedMemory, position: Tensor) -> PreparedMemory:
    """What stands in later slots does no harm, as attention is causal."""
    cache = KeyValueCache._make((*memory, position))
    return PreparedMemory(*write(cache, new, positions(1, position))[:3])


def own_weight(weights: Tensor, position: Tensor) -> Tensor:
    """As every tensor with two time axes is, in a step."""
    return pick(weights, ops.expand_dims(position, 1))


class CrossAttention(Strategy):
    label = "from a prepared memory"

    def start(self, site: Site, call: Call, read: Tensor, capacity: Tensor) -> tuple[Any, Kept]:
        memory = prepare(call)  # first, as the call may erase masks
        return call.run(), Kept(rows=memory)

    def step(self, site: Site, call: Call, kept: Kept, position: Tensor) -> tuple[Any, Nest]:
        mask = pairs_of(call.arguments.get("attention_mask"))
        return attend(call, kept.rows, position, attention_mask=mask), None


class SelfAttention(Strategy):
    label = "from a cache"
    suits = staticmethod(hides_only_by_key)

    def start(self, site: Site, call: Call, read: Tensor, capacity: Tensor) -> tuple[Any, Kept]:
        memory = without_hidden(prepare(call), call.arguments.get("attention_mask"))
        return call.run(), Kept(with_room(memory, capacity))

    def step(self, site: Site, call: Call, kept: Kept, position: Tensor) -> tuple[Any, Nest]:
        new = without_hidden(prepare(call, position), call.arguments.get("attention_mask"))
        memory = with_new(kept.state, new, position)
        result = attend(call, memory, position, attention_mask=None, use_causal_mask=True)
        if isinstance(result, tuple):
            result = result[0], own_weight(result[1], position)
        return result, memory


class KerasSelfAttention(Strategy):
    """Between Keras's projections, where tensors are (batch, length, heads, width)."""

    label = SelfAttention.label
    suits = staticmethod(hides_only_by_key)

    @staticmethod
    def memory_of(call: Call) -> PreparedMemory:
        key, value = (swap_heads_and_length(call.arguments[name]) for name in ("key", "value"))
        batch, _, keys, _ = ops.shape(key)
        memory = PreparedMemory(key, value, ops.ones((batch, keys), "bool"))
        return without_hidden(memory, call.arguments.get("attention_mask"))

    def start(self, site: Site, call: Call, read: Tensor, capacity: Tensor) -> tuple[Any, Kept]:
        return call.run(), Kept(with_room(self.memory_of(call), capacity))

    def step(self, site: Site, call: Call, kept: Kept, position: Tensor) -> tuple[Any, Nest]:
        memory = with_new(kept.state, self.memory_of(call), position)
        query, slots = call.arguments["query"], turn(positions(ops.shape(memory.mask)[1]))
        window = window_of(call.layer)
        mix, weights = attention(
            swap_heads_and_length(query),
            memory.key,
            memory.value,
            score=DotProduct(),
            scale=query.shape[-1] ** -0.5,
            modifiers=[
                Mask(per_key(memory.mask)),
                Band.of(positions(1, position), slots, True, window),
            ],
        )
        return (swap_heads_and_length(mix), own_weight(weights, position)), memory
