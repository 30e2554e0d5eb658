"""Layers that follow keras-hub's conventions for generating. They are known by their arguments."""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keras import ops, tree

from keras_attention._backend.keras_private import get_keras_mask, set_keras_mask
from keras_attention._backend.nests import tensors_of, with_tensors
from keras_attention._backend.portable import argmax, pick, places
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._core.masks import all_of
from keras_attention._hooks.tap import Call
from keras_attention._stepping.roles import close, put, values
from keras_attention._stepping.sites import LAYER_CALL, Record, Site, is_stock
from keras_attention._stepping.strategies.general import SiteCache, Strategy, input_of


def parameters_of(layer: Any) -> list[str]:
    """The names in its `call`, also those that a subclass hands on as `**kwargs`."""
    names: list[str] = []
    for call in (vars(kind)["call"] for kind in type(layer).__mro__ if "call" in vars(kind)):
        own = [*inspect.signature(call).parameters.values()][1:]
        names += [x.name for x in own if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        if all(x.kind != x.VAR_KEYWORD for x in own):
            break
    return [*dict.fromkeys(names)]


def by_name(call: Call) -> dict[str, Any]:
    named = zip(parameters_of(call.layer), call.arguments.get("args", ()), strict=False)
    return dict(named, **call.arguments.get("kwargs", {}))


class Positions(Strategy):
    """A position embedding or a rotation that can be told each row's `positions`."""

    label = "at each step, told its positions"
    reads_the_past = False

    @staticmethod
    def fits(call: Call) -> bool:
        if not {"start_index", "positions"} <= {*parameters_of(call.layer)}:
            return False
        start = (named := by_name(call)).get("start_index", 0)
        return named.get("positions") is None and isinstance(start, int) and start == 0

    def prefill(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        return call.run(), SiteCache()

    def step(self, site: Site, call: Call, cache: SiteCache, at: Tensor) -> tuple[Any, Nest]:
        return call.run(kwargs={**call.arguments.get("kwargs", {}), "positions": at}), None

    def needs_long_trial(self, site: Site) -> bool:
        return True

    def reach(self, site: Site) -> int | None:
        return None if site.layer.weights else 0  # a table ends, and a formula does not


# The forms of a block's cache, each made from keys and values of (batch, 2, length, heads, width).
LAYOUTS: list[Callable[[Tensor], Nest]] = [
    lambda x: (x[:, 0], x[:, 1]),  # first, as a block that wants a pair may take two rows for one
    lambda x: x,
    lambda x: (x, None),  # beside a cache for cross-attention, which may be left out
]


@dataclass(frozen=True)
class BlockCache(Strategy):
    """A decoder block that takes a cache, the index to update it at, and a padding mask.

    It has one index for all rows. So shorter prompts move to the right until all end together, and
    the mask hides what is then before them. The trial shows whether only distances matter to it.
    """

    label = "from the block's own cache"

    cache: str
    mask: str
    head_shape: tuple[int, ...]
    layout: Callable[[Tensor], Nest]
    # The arguments that an earlier block has made from its cache, such as keys that are shared.
    handed_on: tuple[bool, ...]

    @classmethod
    def of(cls, site: Site, record: Record, tolerance: float) -> "BlockCache | None":
        """None unless it has those arguments, and gives the recorded result with some cache."""
        if site.method != LAYER_CALL or not site.parent or is_stock(site.layer):
            return None
        call, names = record.call, parameters_of(site.layer)
        cache = next((x for x in names if f"{x}_update_index" in names), "self_attention_cache")
        masks = [x for x in names if x.endswith("padding_mask")]
        masks = masks or [x for x in names if x == "attention_mask" and cache in names]
        earlier = [x for x in site.parent.children.values() if isinstance(x.strategy, cls)]
        extras = {id(y) for x in earlier for y in x.record.made[2:] if y is not None}
        handed_on = tuple(id(x) in extras for x in site.record.given)
        likeliest = [(x.strategy.head_shape, x.strategy.layout) for x in earlier[-1:]]
        forms = [*likeliest, *itertools.product(head_shapes(record), LAYOUTS)]
        for mask, (shape, layout) in itertools.product(masks[:1], forms):
            strategy = cls(cache, mask, shape, layout, handed_on)
            with contextlib.suppress(Exception):  # which is how a block refuses a wrong cache
                real = strategy._real(call)
                empty = strategy._empty(call, real.shape[1])[0]
                found, _ = strategy._run(site, call, ops.copy, (empty, real), 0)
                if close(values(tree.flatten(found)[0]), values(record.made[0]), tolerance):
                    return strategy
        return None

    def prefill(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        real, shift = self._real(call), ops.expand_dims(ops.max(read, initial=0) - read, 1)
        length = ops.shape(real)[1]
        source = ops.clip(places(size) - shift, 0, length - 1)
        state = self._empty(call, size)[0], (pick(real, source) > 0) & (places(size) >= shift)
        result, state = self._run(site, call, lambda x: pick(x, source[:, :length], 1), state, 0)
        output, *extras = tree.flatten(result)
        output = pick(output, ops.minimum(places(length) + shift, length - 1), 1)
        result = tree.pack_sequence_as(result, [output, *extras])
        return self._with_mask(call, result), SiteCache(state)

    def begin(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        return call.run(), SiteCache(self._empty(call, size))

    def step(self, site: Site, call: Call, cache: SiteCache, at: Tensor) -> tuple[Any, Nest]:
        (held, real), index = cache.state, ops.max(at[:, 0], initial=0)
        state = held, put(real, self._real(call), 1, at - at[:, :1] + index)
        result, state = self._run(site, call, ops.copy, state, index, argmax(at[:, 0]))
        return self._with_mask(call, result), state

    def reach(self, site: Site) -> int | None:
        return None

    def needs_long_trial(self, site: Site) -> bool:
        return True

    def reads(self, site: Site) -> list[bool]:
        return [not x for x in self.handed_on]

    def gives(self, site: Site) -> list[Any]:
        return site.made[:2]

    def rewinds(self, site: Site, batch: int, size: int) -> bool:
        return batch == 1

    def _empty(self, call: Call, size: Tensor) -> tuple[Nest, Tensor]:
        """Keys and values, and which of their positions may be read."""
        x = input_of(call)[0]
        held = ops.zeros((ops.shape(x)[0], 2, size, *self.head_shape), x.dtype)
        return self.layout(held), ops.zeros((ops.shape(x)[0], size), "bool")

    def _real(self, call: Call) -> Tensor:
        """(batch, steps): 1 at the positions that are no padding."""
        (x, mask), named = input_of(call), by_name(call).get(self.mask)
        shape = ops.shape(x)[:2]
        mask = mask if named is None else ops.reshape(ops.cast(named, "bool"), shape)
        return ops.cast(all_of(ops.ones(shape, "bool"), mask), "int32")

    def _run(
        self,
        site: Site,
        call: Call,
        move: Callable[[Tensor], Tensor],
        state: Nest,
        index: Tensor,
        longest_row: Tensor | None = None,
    ) -> tuple[Any, Nest]:
        """`move` is applied to each sequence. Of a table, all rows get the `longest_row`'s part."""

        def moved(x: Tensor, role: Any) -> Tensor:
            if role and role.batched and role.time == (1,):
                return move(x)
            is_a_table = role and role.time == (0,) and longest_row is not None
            return ops.take(x, longest_row, axis=0) if is_a_table else x

        (held, real), leaves = state, tree.flatten(call.arguments)
        arguments = tree.pack_sequence_as(call.arguments, [*map(moved, leaves, site.given[::2])])
        named, mask = by_name(call._replace(arguments=arguments)), ops.cast(real, "int32")
        is_deep = len(getattr(named.get(self.mask), "shape", ())) == 3
        named[self.mask] = ops.expand_dims(mask, 1) if is_deep else mask
        named |= {self.cache: held, f"{self.cache}_update_index": ops.cast(index, "int32")}
        result = call.run(args=(named.pop(parameters_of(call.layer)[0]),), kwargs=named)
        # The new cache follows the usual results, unless it is the last of those.
        count = len(site.example) if isinstance(site.example, tuple | list) else 0
        new = result[min(max(count, 1), len(result) - 1)]
        held = with_tensors(held, tensors_of(new))
        return result[:count] if count else result[0], (held, real)

    @staticmethod
    def _with_mask(call: Call, result: Nest) -> Nest:
        output = tree.flatten(result)[0]
        if call.layer.supports_masking and get_keras_mask(output) is None:
            set_keras_mask(output, input_of(call)[1])
        return result


def head_shapes(block: Record) -> list[tuple[int, ...]]:
    """Each (heads, width) that the layers inside make, or name in their attributes."""
    found = set()
    for call in block.walk():
        if call.made and call.made[0] is not None and len(call.made[0].shape) == 4:
            heads, width = call.made[0].shape[2:]
            # One layer may make queries, keys and values.
            found |= {(heads, width), (heads, width if width % 3 else width // 3)}
        sizes = {
            k: x for k, x in getattr(call.call.layer, "__dict__", {}).items() if type(x) is int
        }
        widths = [x for name, x in sizes.items() if name in ("head_dim", "key_value_dim")]
        found |= {(x, y) for name, x in sizes.items() if name.endswith("heads") for y in widths}
    return sorted(found)
