"""Compares a plan's steps with one whole pass, call by call, to find the calls that differ."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from keras import ops

from keras_attention._backend.tensors import Tensor, to_numpy
from keras_attention._generation.step.model import Model
from keras_attention._generation.step.plan import Plan
from keras_attention._generation.step.roles import Flat, at, close, flatten, refill, values
from keras_attention._generation.step.sites import Record, Site
from keras_attention._generation.strategies.general import Again, Once
from keras_attention._hooks.tap import Call

STEPS = 2  # the second shows whether the first has left the right state


class Proof:
    """`tokens` is (rows, length), and `others` has one row of each other input."""

    def __init__(
        self, model: Model, plan: Plan, others: list[Any], tokens: np.ndarray, tolerance: float
    ) -> None:
        self.model, self.plan, self.others, self.tokens = model, plan, others, tokens
        self.tolerance = tolerance
        self.expected = dict(paired(plan.root, model.record(others, tokens)))

    def mend(self) -> bool:
        """Has each call that cannot step recomputed instead. Returns whether there was one."""
        length, changed = self.tokens.shape[1], False
        # One row steps at the end and one near the start, as rows of a real batch differ.
        read = np.maximum([length - STEPS, min(2, length - STEPS)], 0)
        while faults := self.faults(read):
            changed = True
            for site in faults:
                while site.parent and (isinstance(site.strategy, Again) or not Again.fits(site)):
                    site = site.parent
                site.strategy = Again()
        return changed

    def faults(self, read: np.ndarray) -> list[Site]:
        """The calls whose steps differ, when each row starts after `read` positions.

        A call that differs is given its right result, so those after it are judged on their own.
        """
        plan, length = self.plan, self.tokens.shape[1]
        if plan.root.strategy is not None:
            return []
        faults = [site.parent or site for site in plan.root.in_use() if site not in self.expected]
        faults = faults or [x for x in plan.served if not x.strategy.suits(self.expected[x].call)]
        if faults:
            return faults

        def watch_start(site: Site, call: Call, serve: Callable[[], Any]) -> Any:
            try:
                return serve()
            except Exception:  # of any kind, as it is the user's code
                faults.append(site)
                return self.expected[site].result

        def watch_step(site: Site, call: Call, serve: Callable[[], Any]) -> Any:
            whole = self.expected[site]
            if not self._agrees(flatten(call.arguments), whole.given, roles_read(site), position):
                faults.append(site.parent or site)
            else:
                try:
                    if self._agrees(flatten(result := serve()), whole.made, site.made, position):
                        return result
                except Exception:
                    pass
                faults.append(site)
            return refill(whole.result, at(site.made, whole.made, position))

        # What follows a prompt must be of no use, so it is another row's.
        prompts = np.where(np.arange(length) <= read[:, None], self.tokens, self.tokens[::-1])
        position = ops.convert_to_tensor(read, "int32")
        kept = plan.start(self.model.on(self.others, prompts), position, length, watch_start)
        for t in range(min(STEPS, length - read.max())):
            if faults:
                break
            tokens = np.take_along_axis(self.tokens, read[:, None] + t, axis=1)
            position = ops.convert_to_tensor(read + t, "int32")
            _, states = plan.step(self.model.on(self.others, tokens), kept, position, watch_step)
            kept = {number: x._replace(state=states[number]) for number, x in kept.items()}
        return list(dict.fromkeys(faults))

    def _agrees(self, found: Flat, whole: Flat, roles: list[Any], position: Tensor) -> bool:
        return all(
            close(values(x), role.values_at(values(expected), to_numpy(position)), self.tolerance)
            for x, expected, role in zip(found, whole, roles, strict=False)
            if x is not None and expected is not None and role is not None and role.causal
        )


def paired(site: Site, record: Record) -> Iterable[tuple[Site, Record]]:
    """Each site with its call in one recorded pass."""
    yield site, record
    for key, child in site.children.items():
        if key in record.children:
            yield from paired(child, record.children[key])


def roles_read(site: Site) -> list[Any]:
    """The roles of the arguments that a step reads, and None for the others."""
    if isinstance(site.strategy, Once):
        return []
    read = Again.buffered(site) if isinstance(site.strategy, Again) else itertools.repeat(True)
    return [role if wanted else None for role, wanted in zip(site.given, read, strict=False)]
