"""How a call is served when its own code on one position will not do.

`prefill` sees the call on whole prompts, and keeps what it needs. `step` sees it on one position.
"""

from typing import Any, NamedTuple

from keras import ops

from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._generation.step.roles import Flat, at, flatten, put, refill
from keras_attention._generation.step.sites import Site
from keras_attention._hooks.tap import Call


class SiteCache(NamedTuple):
    """What a prefill leaves for the steps of one call."""

    state: Nest = None  # batch-first tensors that each step changes
    rows: Nest = None  # batch-first tensors that steps only read
    shared: Any = None  # anything that is the same for all rows


class Strategy:
    label: str

    def prefill(
        self, site: Site, call: Call, read: Tensor, capacity: Tensor
    ) -> tuple[Any, SiteCache]:
        """The call's result. Each row's first step comes after `read` positions."""
        raise NotImplementedError

    def step(self, site: Site, call: Call, cache: SiteCache, position: Tensor) -> tuple[Any, Nest]:
        """The call's result at each row's `position`, and the new state."""
        raise NotImplementedError

    def needs_whole_length(self, site: Site) -> bool:
        """Whether `prefill` must see as many positions as there will ever be."""
        return False

    def objection(self, call: Call) -> str | None:
        """What a call on a whole sequence does that `step` cannot follow, if anything."""
        return None


def keep(nest: Nest, flat: Flat, roles: list[Any]) -> SiteCache:
    is_row = [role is not None and role.batched for role in roles]
    rows, shared = (
        [x if own == side else None for x, own in zip(flat, is_row, strict=True)]
        for side in (True, False)
    )
    return SiteCache(None, rows, (nest, shared))


def first_of(*flats: Flat) -> Flat:
    return [next((x for x in each if x is not None), None) for each in zip(*flats, strict=True)]


def prolong(x: Tensor, axis: int, length: Tensor) -> Tensor:
    """Repeats the last position, which unlike zeros is sure to be a valid input."""
    places = ops.minimum(ops.arange(length, dtype="int32"), ops.shape(x)[axis] - 1)
    return ops.take(x, places, axis=axis)


class ComputeOnce(Strategy):
    """The tokens do not reach it. If it has a time axis, it is a table to look positions up in."""

    label = "computed once"

    @staticmethod
    def fits(site: Site) -> bool:
        made = [role for role in site.made if role]
        unreached = not any(role and role.varies for role in (*site.given, *made))
        return unreached and bool(made) and all(role.causal for role in made)

    def prefill(
        self, site: Site, call: Call, read: Tensor, capacity: Tensor
    ) -> tuple[Any, SiteCache]:
        result = call.run()
        return result, keep(result, flatten(result), site.made)

    def step(self, site: Site, call: Call, cache: SiteCache, position: Tensor) -> tuple[Any, Nest]:
        nest, shared = cache.shared
        return refill(nest, at(site.made, first_of(cache.rows, shared), position)), None

    def needs_whole_length(self, site: Site) -> bool:
        return any(role and role.time for role in site.made)


class Recompute(Strategy):
    """Its inputs go into buffers, and it runs on those. That is right for any causal call."""

    label = "recomputed over the whole sequence at every step (slow)"

    @staticmethod
    def buffered(site: Site) -> list[bool]:
        # A mask can depend on the tokens though no trial shows it, as they have no padding.
        return [
            bool(role and role.batched and len(role.time) == 1 and (role.varies or i % 2))
            for i, role in enumerate(site.given)
        ]

    @classmethod
    def fits(cls, site: Site) -> bool:
        given = zip(site.given, cls.buffered(site), strict=True)
        known = all(x.causal and (own or not x.varies) for x, own in given if x)
        first = next(filter(None, site.made), None)
        return known and first is not None and first.causal

    def prefill(
        self, site: Site, call: Call, read: Tensor, capacity: Tensor
    ) -> tuple[Any, SiteCache]:
        flat = flatten(call.arguments)
        buffers = [
            prolong(x, role.time[0], capacity) if own and x is not None else None
            for x, role, own in zip(flat, site.given, self.buffered(site), strict=True)
        ]
        others = [x if buffer is None else None for x, buffer in zip(flat, buffers, strict=True)]
        return call.run(), keep(call.arguments, others, site.given)._replace(state=buffers)

    def step(self, site: Site, call: Call, cache: SiteCache, position: Tensor) -> tuple[Any, Nest]:
        buffers = [
            old if old is None or new is None else put(old, new, role.time[0], position)
            for old, new, role in zip(cache.state, flatten(call.arguments), site.given, strict=True)
        ]
        nest, shared = cache.shared
        # Copies, since masks stick to tensors, and one tensor may be two arguments.
        flat = first_of([None if x is None else ops.copy(x) for x in buffers], cache.rows, shared)
        result = call._replace(arguments=refill(nest, flat)).run()
        return refill(result, at(site.made, flatten(result), position)), buffers

    def needs_whole_length(self, site: Site) -> bool:
        given = zip(site.given, self.buffered(site), strict=True)
        return site.knows_length or any(x and x.time and not own for x, own in given)
