"""Attention from its cache or from a prepared memory, for our layers and for Keras's."""

from typing import Any

import numpy as np
from keras import ops

from keras_attention._arguments.inputs import read_mask
from keras_attention._arguments.options import QueryOptions
from keras_attention._arguments.segments import is_pair, sides
from keras_attention._backend.keras_private import window_of, with_attributes
from keras_attention._backend.nests import map_tensors
from keras_attention._backend.portable import per_key, pick
from keras_attention._backend.tensors import (
    Nest,
    Tensor,
    as_tensor,
    dynamic_shape,
    smaller,
    to_numpy,
)
from keras_attention._base.attend import Attend
from keras_attention._base.attention_base import AttentionBase
from keras_attention._base.cache import (
    CacheView,
    KeyValueCache,
    cache_of,
    slot_positions,
    with_slots,
)
from keras_attention._base.memory import PreparedMemory
from keras_attention._core.heads import swap_heads_and_length, transposed
from keras_attention._core.kernels import kernel_for
from keras_attention._core.masks import all_of
from keras_attention._core.modifiers import Band, Mask
from keras_attention._core.positions import positions
from keras_attention._core.scores import DotProduct
from keras_attention._hooks.tap import Call
from keras_attention._search.exporting import EXPORT
from keras_attention._stepping.dataflow import ALL, POSITIONS, Label
from keras_attention._stepping.roles import put
from keras_attention._stepping.sites import Site, is_stock
from keras_attention._stepping.strategies.general import SiteCache, Strategy, prolong


def joined_mask(call: Call, *names: str) -> Tensor | None:
    masks = map(call.arguments.get, names)
    return all_of(*(ops.cast(x, "bool") for x in masks if x is not None))


def stepping(call: Call) -> Any:
    """Its layer. An export's steps leave out the tiled path, which takes minutes to convert."""
    return with_attributes(call.layer, implementation="plain") if EXPORT.get() else call.layer


def prepare(call: Call) -> PreparedMemory:
    given, mask = call.arguments, joined_mask(call, "value_mask", "key_mask")
    positions = given.get("positions")
    return call.layer.prepare(given["value"], given.get("key"), mask, positions=positions)


def attend(call: Call, memory: PreparedMemory, position: Tensor, **changes: Any) -> Any:
    asked = QueryOptions.among(call.arguments)
    offset = 0 if asked.query_offset is None else ops.cast(as_tensor(asked.query_offset), "int32")
    options = {**asked._asdict(), "query_offset": position + offset, **changes}
    return stepping(call).attend(call.arguments["query"], memory, **options)


def pairs_of(call: Call) -> Tensor | None:
    """Its `attention_mask`, in any form that Keras takes, as (batch, heads, queries, keys)."""
    if (mask := call.arguments.get("attention_mask")) is None:
        return None
    mask = read_mask(mask)
    while len(mask.shape) < 4:
        mask = ops.expand_dims(mask, -3)
    return mask


def readable(call: Call, mask: Tensor) -> Tensor:
    """The keys of a (batch, keys) `mask` that the call's `attention_mask` does not hide.

    A mask that is built by hand is taken to be causal, and otherwise to hide whole keys. Then a
    key is hidden from every query if it is hidden from its own position.
    """
    if (pairs := pairs_of(call)) is None:
        return mask
    at = positions(ops.shape(mask)[1])
    return mask & ops.any(ops.logical_and(pairs, ops.equal(at, transposed(at))), axis=(1, 2))


class CrossAttention(Strategy):
    label = "from a prepared memory"
    reads_the_past = False

    def prefill(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        memory = prepare(call)  # first, as the call may erase masks
        return call.run(), SiteCache(rows=memory)

    def step(self, site: Site, call: Call, cache: SiteCache, at: Tensor) -> tuple[Any, Nest]:
        return attend(call, cache.rows, at[:, 0], attention_mask=pairs_of(call)), None


class KerasCrossAttention(Strategy):
    """Between Keras's projections, of which those of the memory are computed once."""

    label = "at each step"
    reads_the_past = False

    def prefill(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        return call.run(), SiteCache()

    def step(self, site: Site, call: Call, cache: SiteCache, at: Tensor) -> tuple[Any, Nest]:
        return call.run(), None


class CachedAttention(Strategy):
    """Causal self-attention. With a sliding window its cache rolls, and never grows past that."""

    label = "from a cache"

    def begin(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        def zeros(x: Tensor) -> Tensor:  # which leave the model's weights out of an export's graph
            return ops.zeros((ops.shape(read)[0], *dynamic_shape(x)[1:]), x.dtype)

        result, cache = self.prefill(site, call, read, size)
        return result, SiteCache(map_tensors(zeros, cache.state))

    def resized(self, site: Site, state: Nest, size: Tensor) -> Nest:
        may_change = state.mask.shape[1] is None  # a loop keeps every size that its graph knows
        return with_slots(state, size) if may_change and not window_of(site.layer) else state

    def reach(self, site: Site) -> int | None:
        return window_of(site.layer)

    def rewinds(self, site: Site, batch: int, size: int) -> bool:
        return size <= (window_of(site.layer) or size)

    def takes(self, site: Site, label: Label) -> bool:
        """A mask of pairs must hide whole keys, and may hide the same positions as queries."""
        is_a_mask = label is site.label_of("attention_mask")
        others = sum(x is label for x in site.flow.labels) > 1  # `POSITIONS` is one object
        is_known = label is POSITIONS or (label.form == ALL and label.sides != {-2})
        return is_a_mask and is_known and not others

    def unsupported_argument(self, call: Call) -> str | None:
        """Whether `readable` is right about the mask. No rounding can hide a fault from this."""
        if (pairs := pairs_of(call)) is None:
            return None
        length = max(pairs.shape[2:])
        mask = np.broadcast_to(to_numpy(pairs), (*pairs.shape[:2], length, length))
        too_far = np.tri(length, k=-(window_of(call.layer) or length), dtype=bool)
        real = np.diagonal(mask, axis1=2, axis2=3)
        in_reach = np.tri(length, dtype=bool) & ~too_far & real[..., None]
        if not np.any((mask != real[:, :, None]) & in_reach):
            return None
        return "has an `attention_mask` that hides more than later positions and padding"

    @staticmethod
    def filled(call: Call, memory: PreparedMemory, read: Tensor, size: Tensor) -> KeyValueCache:
        window = window_of(call.layer)
        slots = size if window is None else smaller(size, min(window, 2**31 - 1))
        return cache_of(memory._replace(mask=readable(call, memory.mask)), read, slots)

    @staticmethod
    def resumed(cache: KeyValueCache, at: Tensor) -> KeyValueCache:
        """Without any positions that it has been wound back over."""
        held = slot_positions(at[:, 0], ops.shape(cache.mask)[1])[:, 0, 0]
        return cache._replace(mask=cache.mask & (held < at[:, :1]), index=at[:, 0])

    @staticmethod
    def among_themselves(weights: Tensor, at: Tensor) -> Tensor:
        """Of any tensor that has two time axes, a step sees only its own positions on both."""
        return pick(weights, at % ops.shape(weights)[-1])


class SelfAttention(CachedAttention):
    """By the layer's own `step`. Beside its cache, the state has any `segment_ids` so far."""

    def __init__(self, call: Call) -> None:
        self.has_segments = call.arguments.get("segment_ids") is not None
        self.has_bias = call.arguments.get("attention_bias") is not None

    def resized(self, site: Site, state: Nest, size: Tensor) -> Nest:
        if self.has_bias:  # which has an entry for each slot
            return state
        return super().resized(site, state[0], size), state[1]

    def reach(self, site: Site) -> int | None:
        return None if self.has_segments else super().reach(site)

    def prefill(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        cache = self.filled(call, prepare(call), read, size)
        if (ids := call.arguments.get("segment_ids")) is not None:
            ids = prolong(sides(ids)[1], 1, size)
            ids = ops.broadcast_to(ids, (ops.shape(read)[0], size))
        return call.run(), SiteCache((cache, ids))

    def step(self, site: Site, call: Call, cache: SiteCache, at: Tensor) -> tuple[Any, Nest]:
        asked, given = QueryOptions.among(call.arguments), call.arguments
        own, ids = cache.state
        segments = None
        if ids is not None:
            of_queries, of_keys = sides(asked.segment_ids)
            segments = ids = put(ids, of_keys, 1, at)
            segments = (of_queries, ids) if is_pair(asked.segment_ids) else ids
        every_row = ops.ones(ops.shape(at), "bool")
        output, own, *weights = AttentionBase.step(
            stepping(call),
            given["query"],
            self.resumed(own, at),
            joined_mask(call, "query_mask"),
            asked.attention_bias,
            return_attention_scores=asked.return_attention_scores,
            segment_ids=segments,
            positions=asked.positions,
            value=given["value"],
            key=given.get("key"),
            value_mask=readable(
                call, all_of(every_row, joined_mask(call, "value_mask", "key_mask"))
            ),
        )
        return (output, self.among_themselves(weights[0], at)) if weights else output, (own, ids)


class KerasSelfAttention(CachedAttention):
    """Between Keras's projections, where tensors are (batch, length, heads, width)."""

    def needs_long_trial(self, site: Site) -> bool:
        return not is_stock(site.layer)

    @staticmethod
    def memory_of(call: Call) -> PreparedMemory:
        key, value = (swap_heads_and_length(call.arguments[name]) for name in ("key", "value"))
        batch, _, keys, _ = ops.shape(key)
        return PreparedMemory(key, value, ops.ones((batch, keys), "bool"))

    def prefill(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        return call.run(), SiteCache(self.filled(call, self.memory_of(call), read, size))

    def step(self, site: Site, call: Call, cache: SiteCache, at: Tensor) -> tuple[Any, Nest]:
        new, window = self.memory_of(call), window_of(call.layer)
        new = new._replace(mask=readable(call, new.mask))
        seen = CacheView(self.resumed(cache.state, at), new, window)
        band = Band.of(seen.at, seen.key_positions, True, window)
        attend = Attend(DotProduct(), True, (Mask(per_key(seen.memory.mask)), band))
        given = swap_heads_and_length(call.arguments["query"]), *seen.memory[:2]
        mix, weights = attend(*given)
        if kernel_for(attend.problem(*given), "auto").name == "filled":
            # It gives no weights. XLA drops those above, unless the model uses them.
            mix, _ = attend._replace(implementation="auto")(*given)
        weights = self.among_themselves(seen.by_slot(weights), at)
        return (swap_heads_and_length(mix), weights), seen.after
