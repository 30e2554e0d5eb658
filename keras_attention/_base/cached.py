"""Causal self-attention a few positions at a time, through a key-value cache."""

import math
from typing import Any

from keras import ops

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.request import Request, Source
from keras_attention._backend.keras_private import (
    get_keras_mask,
    set_keras_mask,
)
from keras_attention._backend.modes import is_ragged
from keras_attention._backend.tensors import Tensor, constant
from keras_attention._base.attention_base import AttentionBase
from keras_attention._base.cache import CacheView, KeyValueCache
from keras_attention._hooks.tap import tappable


class Cached(AttentionBase):
    def init_cache(self, batch_size: Tensor, max_length: Tensor) -> KeyValueCache:
        """An empty cache for `step`, with room for `max_length` positions in each row."""
        self._require_built("init_cache", batch_size, max_length)
        batch_size = checks.integer_or_tensor("batch_size", batch_size, minimum=0)
        max_length = checks.integer_or_tensor("max_length", max_length)
        heads, key_width, value_width = self._layout
        slots = (batch_size, heads, max_length)
        return KeyValueCache(
            key=ops.zeros((*slots, key_width), self.compute_dtype),
            value=ops.zeros((*slots, value_width), self.compute_dtype),
            mask=ops.zeros((batch_size, max_length), "bool"),
            index=ops.zeros((batch_size,), "int32"),
        )

    @tappable
    def step(
        self,
        x: Tensor,
        cache: KeyValueCache,
        mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        *,
        training: bool | None = None,
        return_attention_scores: bool = False,
        segment_ids: Any = None,
    ) -> tuple[Any, ...]:
        """Causal self-attention for the next positions: returns `(output, cache)`.

        `x` is (batch, steps, width), or (batch, width) for one step. The cache remembers `mask`,
        so prompts of different lengths share a batch when padded on the left. `attention_bias`
        and the weights, which come last if asked for, have one key for each of the cache's slots.
        `segment_ids` has the ids of the whole sequence, at least up to these positions.

        Running past `max_length` raises; XLA cannot raise, so there the output is NaN. A cache
        that is at least as long as the `sliding_window` never fills.
        """
        self._require_built("step", x, cache, mask, attention_bias, segment_ids)
        if not isinstance(cache, tuple) or len(cache) != len(KeyValueCache._fields):
            checks.refuse("cache", "be the result of `init_cache` or `step`", type(cache))
        cache, shape = KeyValueCache(*cache), inputs.shape_of(x)
        self._layout.check("cache", "init_cache", cache, self.compute_dtype)
        mask = inputs.mask_of(x, mask)
        if is_ragged(x):
            checks.refuse("x", "be dense: pad prompts on the left, and give `mask`", type(x))
        inputs.check_sequence("x", shape, or_one_step=True)
        inputs.check_batch("x", shape, "cache", tuple(cache.mask.shape))
        inputs.check_padding_mask("mask", mask, shape)
        for width in self._widths:
            inputs.check_width("x", shape, width)
        request = Request(
            x,
            query_mask=mask,
            training=training,
            attention_bias=attention_bias,
            query_offset=cache.index,
            use_causal_mask=True,
            return_attention_scores=return_attention_scores,
        )
        self._check_request(request, tuple(cache.mask.shape))

        new = self._remember(Source(x, value_mask=mask), offset=cache.index)
        view = CacheView(cache, new, self.sliding_window)
        request = request._replace(
            attention_bias=view.by_key(attention_bias), segment_ids=view.segments(segment_ids)
        )
        result = self._read(request, view.memory, view.positions)
        output, *weights = result if return_attention_scores else (result,)
        fits = ops.reshape(view.fits, (-1, *(1 for _ in output.shape[1:])))
        checked = ops.where(fits, output, constant(math.nan, output))
        set_keras_mask(checked, get_keras_mask(output))
        return checked, view.after, *map(view.by_slot, weights)
