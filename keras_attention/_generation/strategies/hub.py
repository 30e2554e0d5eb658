"""Layers that follow keras-hub's conventions for generating. They are known by their arguments."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from keras import ops, tree

from keras_attention._backend.keras_private import get_keras_mask, set_keras_mask
from keras_attention._backend.portable import pick, places
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._core.masks import all_of
from keras_attention._generation.step.roles import close, put, values
from keras_attention._generation.step.sites import LAYER_CALL, Record, Site
from keras_attention._generation.strategies.general import SiteCache, Strategy, input_of
from keras_attention._hooks.tap import Call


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


def run_with(call: Call, x: Tensor, changes: dict[str, Any]) -> Any:
    """On `x` as its first argument, and with some others changed."""
    named = by_name(call) | changes
    del named[parameters_of(call.layer)[0]]
    return call.run(args=(x,), kwargs=named)


class Positions(Strategy):
    """A position embedding or a rotation that can be told each row's `positions`."""

    label = "at each step, told its positions"
    sees_length = True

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

    def reach(self, site: Site) -> int | None:
        return None if site.layer.weights else 0  # a table ends, and a formula does not


class BlockCache(Strategy):
    """A decoder block that takes a cache, the index to update it at, and a padding mask.

    It has one index for all rows. So shorter prompts move to the right until all end together, and
    the mask hides what is then before them. The proof shows whether only distances matter to it.
    """

    label = "from the block's own cache"
    sees_length = True

    def __init__(self, cache: str, mask: str, head_shape: tuple[int, ...]) -> None:
        self.cache, self.mask, self.head_shape = cache, mask, head_shape

    @classmethod
    def of(cls, record: Record, tolerance: float) -> "BlockCache | None":
        """None unless it has those arguments, and gives the recorded result with some cache."""
        if record.call.name != LAYER_CALL:
            return None
        call, names = record.call, parameters_of(record.call.layer)
        caches = [x for x in names if f"{x}_update_index" in names]
        masks = [x for x in names if x.endswith("padding_mask")]
        if not caches or not masks:
            return None
        x, expected = input_of(call)[0], values(tree.flatten(record.result)[0])
        for head_shape in sorted({*head_shapes(record)}):
            strategy = cls(caches[0], masks[0], head_shape)
            with contextlib.suppress(Exception):  # which is how a block refuses a wrong shape
                empty = strategy._empty(x, x.shape[1])[0]
                found, _ = strategy._run(call, x, (empty, strategy._real(call)), 0)
                if close(values(found), expected, tolerance):
                    return strategy
        return None

    def prefill(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        x = input_of(call)[0]
        length, shift = ops.shape(x)[1], ops.expand_dims(ops.max(read, initial=0) - read, 1)
        source = ops.clip(places(size) - shift, 0, length - 1)
        real = (pick(ops.cast(self._real(call), "int32"), source) > 0) & (places(size) >= shift)
        moved = pick(x, source[:, :length], 1)
        output, state = self._run(call, moved, (self._empty(x, size)[0], real), 0)
        output = pick(output, ops.minimum(places(length) + shift, length - 1), 1)
        return self._with_mask(call, output), SiteCache(state)

    def begin(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        return call.run(), SiteCache(self._empty(input_of(call)[0], size))

    def step(self, site: Site, call: Call, cache: SiteCache, at: Tensor) -> tuple[Any, Nest]:
        (held, real), index = cache.state, ops.max(at[:, 0], initial=0)
        real = put(real, self._real(call), 1, at - at[:, :1] + index)
        output, state = self._run(call, ops.copy(input_of(call)[0]), (held, real), index)
        return self._with_mask(call, output), state

    def reach(self, site: Site) -> int | None:
        return None

    def rewinds(self, site: Site, batch: int, size: int) -> bool:
        return batch == 1

    def _empty(self, x: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values, and which of their positions may be read."""
        batch = ops.shape(x)[0]
        held = ops.zeros((batch, 2, size, *self.head_shape), x.dtype)
        return held, ops.zeros((batch, size), "bool")

    def _real(self, call: Call) -> Tensor:
        (x, propagated), named = input_of(call), by_name(call).get(self.mask)
        mask = propagated if named is None else ops.cast(named, "bool")
        return all_of(ops.ones(ops.shape(x)[:2], "bool"), mask)

    def _run(self, call: Call, x: Tensor, state: Nest, index: Tensor) -> tuple[Tensor, Nest]:
        held, real = state
        changes = {self.cache: held, f"{self.cache}_update_index": index}
        output, held = run_with(call, x, {**changes, self.mask: ops.cast(real, "int32")})
        return output, (held, real)

    @staticmethod
    def _with_mask(call: Call, output: Tensor) -> Tensor:
        if call.layer.supports_masking and get_keras_mask(output) is None:
            set_keras_mask(output, input_of(call)[1])
        return output


def head_shapes(record: Record) -> Iterator[tuple[int, ...]]:
    """(heads, width) of what the layers inside it make. One may make queries, keys and values."""
    for child in record.children.values():
        yield from head_shapes(child)
        if child.made and child.made[0] is not None and len(child.made[0].shape) == 4:
            heads, width = child.made[0].shape[2:]
            yield from [(heads, width), (heads, width // 3)][: 1 + (width % 3 == 0)]
