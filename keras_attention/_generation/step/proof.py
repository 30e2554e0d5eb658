"""Compares a plan's steps with one whole pass, call by call, to find the calls that differ."""

import itertools
import re
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from keras import ops

from keras_attention._backend.tensors import Tensor, to_numpy
from keras_attention._generation.step.model import Model
from keras_attention._generation.step.plan import Plan
from keras_attention._generation.step.roles import Flat, at, close, flatten, refill, values
from keras_attention._generation.step.sites import Record, Site
from keras_attention._generation.strategies.declared import DeclaredStep
from keras_attention._generation.strategies.general import ComputeOnce, Recompute
from keras_attention._hooks.tap import Call

STEPS = 2  # the second shows whether the first has left the right state
DIFFERS = "gives other numbers one position at a time than on the whole sequence"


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
            for site, fault in faults.items():
                demote(site, fault)
        return changed

    def faults(self, read: np.ndarray) -> dict[Site, str]:
        """The calls whose steps differ, and how, when each row starts after `read` positions.

        A call that differs is given its right result, so those after it are judged on their own.
        """
        plan, length = self.plan, self.tokens.shape[1]
        if isinstance(plan.root.strategy, Recompute):
            return {}
        missing = (site for site in plan.root.in_use() if site not in self.expected)
        faults = {site.parent or site: "calls other layers on a longer input" for site in missing}
        for site in [] if faults else plan.served:
            if objection := site.strategy.objection(self.expected[site].call):
                faults[site] = objection
        if faults:
            return faults

        def watch_prefill(site: Site, call: Call, serve: Callable[[], Any]) -> Any:
            try:
                return serve()
            except Exception as error:  # of any kind, as it is the user's code
                faults.setdefault(site, f"raised {in_one_line(error)}")
                return self.expected[site].result

        def watch_step(site: Site, call: Call, serve: Callable[[], Any]) -> Any:
            whole = self.expected[site]
            if not self._agrees(flatten(call.arguments), whole.given, roles_read(site), position):
                faults.setdefault(site.parent or site, DIFFERS)
            else:
                try:
                    if self._agrees(flatten(result := serve()), whole.made, site.made, position):
                        return result
                    faults.setdefault(site, DIFFERS)
                except Exception as error:
                    faults.setdefault(site, f"raised {in_one_line(error)}")
            return refill(whole.result, at(site.made, whole.made, position))

        # What follows a prompt must be of no use, so it is another row's.
        prompts = np.where(np.arange(length) <= read[:, None], self.tokens, self.tokens[::-1])
        position = ops.convert_to_tensor(read, "int32")
        caches = plan.prefill(self.model.on(self.others, prompts), position, length, watch_prefill)
        for t in range(min(STEPS, length - read.max())):
            if faults:
                break
            tokens = np.take_along_axis(self.tokens, read[:, None] + t, axis=1)
            position = ops.convert_to_tensor(read + t, "int32")
            _, states = plan.step(self.model.on(self.others, tokens), caches, position, watch_step)
            caches = {number: x._replace(state=states[number]) for number, x in caches.items()}
        return faults

    def _agrees(self, found: Flat, whole: Flat, roles: list[Any], position: Tensor) -> bool:
        return all(
            close(values(x), role.values_at(values(expected), to_numpy(position)), self.tolerance)
            for x, expected, role in zip(found, whole, roles, strict=False)
            if x is not None and expected is not None and role is not None and role.causal
        )


def demote(site: Site, fault: str) -> None:
    """A declared step gives way to a derived one. That gives way to recomputing the call."""
    if isinstance(site.strategy, DeclaredStep):
        site.strategy, site.remark = None, f"its own `step` is not used, as it {fault}"
        return
    holder = site
    while holder.parent and (isinstance(holder.strategy, Recompute) or not Recompute.fits(holder)):
        holder = holder.parent
    who = "it" if holder.layer is site.layer else f"{site.layer.name!r}, inside it,"
    holder.strategy = Recompute()
    holder.remark = "; ".join(filter(None, [holder.remark, f"{who} {fault}"]))


def in_one_line(error: Exception) -> str:
    """Without the frame that Keras puts around a layer's error."""
    text = re.sub(
        r"\x1b\[\d+m|Exception encountered when calling \S+|(?s:Arguments received.*)",
        "",
        str(error),
    )
    return textwrap.shorten(f"{type(error).__name__}: {text}", 300)


def paired(site: Site, record: Record) -> Iterable[tuple[Site, Record]]:
    """Each site with its call in one recorded pass."""
    yield site, record
    for key, child in site.children.items():
        if key in record.children:
            yield from paired(child, record.children[key])


def roles_read(site: Site) -> list[Any]:
    """The roles of the arguments that a step reads, and None for the others."""
    if isinstance(site.strategy, ComputeOnce):
        return []
    read = (
        Recompute.buffered(site) if isinstance(site.strategy, Recompute) else itertools.repeat(True)
    )
    return [role if wanted else None for role, wanted in zip(site.given, read, strict=False)]
