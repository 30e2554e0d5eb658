"""How a call is served when its own code, run on the new positions alone, will not do.

`prefill` sees the call on whole prompts, and keeps what it needs. `step` sees it on the next
positions, whose numbers are in `at`, (batch, steps).
"""

from typing import Any, NamedTuple

from keras import ops, tree

from keras_attention._backend.keras_private import get_keras_mask
from keras_attention._backend.portable import pick
from keras_attention._backend.tensors import Nest, Tensor, is_floating
from keras_attention._hooks.tap import Call
from keras_attention._stepping.dataflow import POSITIONS, Label
from keras_attention._stepping.roles import Flat, flatten, picked, put, refill
from keras_attention._stepping.sites import Record, Site, joins_a_table


class SiteCache(NamedTuple):
    """What a prefill leaves for the steps of one call: nests of tensors."""

    state: Nest = None  # batch-first, and changed by each step
    rows: Nest = None  # batch-first, and only read
    shared: Nest = None  # the same for all rows, and only read


class Strategy:
    label: str  # for the summary
    reads_the_past = True
    obeys_masks = True  # whether a mask hides a position from the later ones

    def prefill(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        """The call's result, and a cache of `size` that has each row's first `read` positions."""
        raise NotImplementedError

    def begin(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        """`prefill` where `read` is all zeros, which may be simpler."""
        return self.prefill(site, call, read, size)

    def step(self, site: Site, call: Call, cache: SiteCache, at: Tensor) -> tuple[Any, Nest]:
        """The call's result, and the new state."""
        raise NotImplementedError

    def resized(self, site: Site, state: Nest, size: Tensor) -> Nest:
        """The state with room for just `size` positions, if that is possible and saves time."""
        return state

    def reach(self, site: Site) -> int | None:
        """The size of a cache that never fills, or None if every one does."""
        return 0

    def rewinds(self, site: Site, batch: int, size: int) -> bool:
        """Whether a step may start at an earlier position than the last one ended at."""
        return True

    def needs_whole_length(self, site: Site) -> bool:
        """Whether `prefill` must see as many positions as there will ever be."""
        return False

    def needs_long_trial(self, site: Site) -> bool:
        """Whether its steps rest on the layer's own code, which may fail far from the start."""
        return False

    def reads(self, site: Site) -> list[bool]:
        """Which of the call's flattened arguments a step reads."""
        return [True] * len(site.given)

    def gives(self, site: Site) -> list[Any]:
        """The roles of the flattened results that a step gives as a whole pass does."""
        return site.made

    def takes(self, site: Site, label: Label) -> bool:
        """Whether a step can take an argument that has this label, and no axis of positions."""
        return False

    def unsupported_label(self, site: Site) -> str | None:
        """What the calling code does to an argument, so that a step would get a wrong one."""
        read = (x for x, own in zip(site.flow.labels, self.reads(site), strict=False) if x and own)
        return next((x.lost_by for x in read if not x.axis and not self.takes(site, x)), None)

    def unsupported_argument(self, call: Call) -> str | None:
        """What the arguments of a call on a whole sequence hold that `step` cannot follow."""
        return None


class WithState(Strategy):
    """Its state sums up the past, so it never fills, and cannot be wound back."""

    def rewinds(self, site: Site, batch: int, size: int) -> bool:
        return False


def input_of(call: Call) -> tuple[Tensor, Tensor | None]:
    """A layer's first argument, cast as calling the layer would cast it, and its mask."""
    named = call.arguments.get("kwargs", {})
    x = tree.flatten([*call.arguments.get("args", ()), *named.values()])[0]
    mask = get_keras_mask(x) if named.get("mask") is None else named["mask"]
    if call.layer.autocast and is_floating(x):
        x = ops.cast(x, call.layer.input_dtype)
    return x, mask


def keep(flat: Flat, roles: list[Any]) -> SiteCache:
    is_row = [role is not None and role.batched for role in roles]
    rows = [x if own else None for x, own in zip(flat, is_row, strict=True)]
    shared = [None if own else x for x, own in zip(flat, is_row, strict=True)]
    return SiteCache(None, rows, shared)


def first_of(*flats: Flat) -> Flat:
    return [next((x for x in each if x is not None), None) for each in zip(*flats, strict=True)]


def prolong(x: Tensor, axis: int, length: Tensor) -> Tensor:
    """Repeats the last position, which unlike zeros is sure to be a valid input."""
    places = ops.minimum(ops.arange(length, dtype="int32"), ops.shape(x)[axis] - 1)
    return ops.take(x, places, axis=axis)


class ComputeOnce(Strategy):
    """The tokens do not reach it. If it has a time axis, it is a table to look positions up in."""

    label = "computed once"
    reads_the_past = False

    @staticmethod
    def fits(site: Site) -> bool:
        made = [role for role in site.made if role]
        if not made or not all(role.causal and not role.varies for role in made):
            return False
        return any(site.flow.made_labels) or not any(role and role.varies for role in site.given)

    def reads(self, site: Site) -> list[bool]:
        return []

    def prefill(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        result = call.run()
        return result, keep(flatten(result), site.made)

    def step(self, site: Site, call: Call, cache: SiteCache, at: Tensor) -> tuple[Any, Nest]:
        return refill(site.example, picked(site.made, first_of(cache.rows, cache.shared), at)), None

    def needs_whole_length(self, site: Site) -> bool:
        return any(role and role.time for role in site.made)

    def reach(self, site: Site) -> int | None:
        return None if self.needs_whole_length(site) else 0


class WithTable(Strategy):
    """A sum or a product of the data and a tensor that the layer has made from the positions.

    That table depends on no data. The prefill keeps it at its whole length, and a step takes rows.
    """

    label = "at each step, with a table of positions"
    reads_the_past = False

    def __init__(self, followed: Record) -> None:
        self.index = followed.labels[2::2].index(POSITIONS)  # after the function's own entry
        self.rank, self.axis = len(followed.result.shape), followed.made_labels[0].axis.number  # type: ignore[union-attr]
        shape = tuple(followed.call.arguments["operands"][self.index].shape)
        self.is_per_row = len(shape) == self.rank and shape[0] > 1

    @staticmethod
    def fits(followed: Record) -> bool:
        label = followed.made_labels[0]
        return joins_a_table(followed) and bool(
            label and label.axis and followed.result.shape[0] == 2
        )

    def reads(self, site: Site) -> list[bool]:
        return [i // 2 != self.index + 1 for i in range(len(site.given))]

    def prefill(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        table = call.arguments["operands"][self.index]
        while len(table.shape) < self.rank:
            table = ops.expand_dims(table, 0)
        return call.run(), SiteCache(rows=table) if self.is_per_row else SiteCache(shared=table)

    def step(self, site: Site, call: Call, cache: SiteCache, at: Tensor) -> tuple[Any, Nest]:
        operands = [*call.arguments["operands"]]
        operands[self.index] = pick(cache.rows if self.is_per_row else cache.shared, at, self.axis)
        return call.run(operands=operands), None

    def needs_whole_length(self, site: Site) -> bool:
        return True

    def reach(self, site: Site) -> int | None:
        return None


class Recompute(Strategy):
    """Its inputs go into buffers, and it runs on those. That is right for any causal call."""

    label = "recomputed over the whole sequence at every step (slow)"
    obeys_masks = False

    @staticmethod
    def buffered(site: Site) -> list[bool]:
        # A mask can depend on the tokens though no trial shows it, as they have no padding.
        return [
            bool(role and role.batched and len(role.time) == 1 and (role.varies or i % 2))
            for i, role in enumerate(site.given)
        ]

    def reads(self, site: Site) -> list[bool]:
        return self.buffered(site)

    @classmethod
    def fits(cls, site: Site) -> bool:
        given = zip(site.given, cls.buffered(site), strict=True)
        known = all(x.causal and (own or not x.varies) for x, own in given if x)
        first = next(filter(None, site.made), None)
        return known and site.lengths_at is not None and first is not None and first.causal

    def prefill(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        flat = flatten(call.arguments)
        buffers = [
            prolong(x, role.time[0], size) if own and x is not None else None
            for x, role, own in zip(flat, site.given, self.buffered(site), strict=True)
        ]
        others = [x if buffer is None else None for x, buffer in zip(flat, buffers, strict=True)]
        return call.run(), keep(others, site.given)._replace(state=buffers)

    def step(self, site: Site, call: Call, cache: SiteCache, at: Tensor) -> tuple[Any, Nest]:
        buffers = [
            old if old is None or new is None else put(old, new, role.time[0], at)
            for old, new, role in zip(cache.state, flatten(call.arguments), site.given, strict=True)
        ]
        # Copies, since masks stick to tensors, and one tensor may be two arguments.
        copies = [None if x is None else ops.copy(x) for x in buffers]
        arguments = refill(call.arguments, first_of(copies, cache.rows, cache.shared))
        sizes = (
            ops.shape(x)[y.time[0]]
            for x, y in zip(buffers, site.given, strict=True)
            if x is not None
        )
        leaves, size = tree.flatten(arguments), next(sizes, None)
        leaves = [size if i in (site.lengths_at or ()) else x for i, x in enumerate(leaves)]
        result = call._replace(arguments=tree.pack_sequence_as(arguments, leaves)).run()
        return refill(result, picked(site.made, flatten(result), at)), buffers

    def needs_whole_length(self, site: Site) -> bool:
        given = zip(site.given, self.buffered(site), strict=True)
        return any(role and role.time and not own for role, own in given)

    def reach(self, site: Site) -> int | None:
        return None
