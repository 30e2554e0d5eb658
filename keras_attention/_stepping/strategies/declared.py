"""A layer that says how it steps, by having `init_cache` and `step`."""

from typing import Any

from keras import layers, ops, tree

from keras_attention._backend.keras_private import get_keras_mask, set_keras_mask
from keras_attention._backend.nests import map_tensors
from keras_attention._backend.portable import pick, places
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._base.attention_base import AttentionBase
from keras_attention._core.masks import keep_rows
from keras_attention._hooks.tap import Call
from keras_attention._search.common import while_loop
from keras_attention._stepping.sites import Site, is_stock
from keras_attention._stepping.strategies.general import SiteCache, WithState, input_of

# Prompts differ in length, and `step` takes as many positions for every row. So each row takes
# chunks of the first size for as long as its prompt has one left, and then of the next size.
CHUNKS = (32, 4, 1)


def declares_a_step(layer: Any) -> bool:
    """A query-key layer's own `step` is only self-attention, so its call decides for it."""
    methods = (getattr(type(layer), name, None) for name in ("init_cache", "step"))
    if not isinstance(layer, layers.Layer) or not all(map(callable, methods)):
        return False
    return not (
        isinstance(layer, AttentionBase) and layer.step.__module__.startswith("keras_attention.")
    )


class DeclaredStep(WithState):
    label = "by its own step"

    def needs_long_trial(self, site: Site) -> bool:
        return not is_stock(site.layer)

    def unsupported_argument(self, call: Call) -> str | None:
        given = [x for x in tree.flatten(call.arguments) if ops.is_tensor(x)]
        if all(any(x is y for y in (given[0], input_of(call)[1])) for x in given):
            return None
        return "is called with tensors that `step` would not get"

    def begin(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        return call.run(), SiteCache(empty_cache(call, size))

    def prefill(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        (x, mask), layer, empty = input_of(call), call.layer, empty_cache(call, size)
        progress = ops.zeros_like(read), empty
        for steps in CHUNKS:

            def takes_more(progress: Nest, steps: int = steps) -> Tensor:
                return progress[0] + steps <= read

            def take_chunk(progress: Nest, steps: int = steps) -> Nest:
                (done, cache), takes = progress, takes_more(progress, steps)
                at = ops.minimum(ops.expand_dims(done, 1) + places(steps), ops.shape(x)[1] - 1)
                chunk_mask = None if mask is None else pick(ops.cast(mask, "int32"), at) > 0
                # A row that waits is stepped from an empty cache, as its own might overflow.
                _, new = step(layer, pick(x, at, axis=1), by_row(takes, cache, empty), chunk_mask)
                return done + steps * ops.cast(takes, "int32"), by_row(takes, new, cache)

            if x.shape[1] is None or steps < x.shape[1]:
                progress = while_loop(lambda now: ops.any(takes_more(now)), take_chunk, progress)
        return call.run(), SiteCache(progress[1])

    def step(self, site: Site, call: Call, cache: SiteCache, at: Tensor) -> tuple[Any, Nest]:
        (x, mask), layer = input_of(call), call.layer
        output, state = step(layer, x, cache.state, mask)
        if layer.supports_masking:  # as calling the layer would
            masks = layer.compute_mask(x, mask)
            for y, own in zip(tree.flatten(output), tree.flatten(masks), strict=False):
                if own is not None and get_keras_mask(y) is None:
                    set_keras_mask(y, own)
        return output, state


def empty_cache(call: Call, size: Tensor) -> Nest:
    cache = call.layer.init_cache(ops.shape(input_of(call)[0])[0], size)
    return map_tensors(ops.convert_to_tensor, cache)


def step(layer: Any, x: Tensor, cache: Nest, mask: Tensor | None) -> tuple[Any, Nest]:
    if mask is None:
        return layer.step(x, cache)
    set_keras_mask(x, mask)
    return layer.step(x, cache, mask=mask)


def by_row(takes_new: Tensor, new: Nest, old: Nest) -> Nest:
    return tree.map_structure(lambda x, y: x if x is None else keep_rows(takes_new, x, y), new, old)
