"""Compares a plan's steps with one whole pass, call by call, to find the calls that differ."""

import itertools
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_attention._backend.tensors import as_int32
from keras_attention._generation.step.model import Model
from keras_attention._generation.step.plan import Plan
from keras_attention._generation.step.roles import Flat, close, flatten, picked, refill, values
from keras_attention._generation.step.sites import Record, Site
from keras_attention._generation.strategies.declared import DeclaredStep
from keras_attention._generation.strategies.general import ComputeOnce, Recompute
from keras_attention._generation.strategies.hub import BlockCache
from keras_attention._hooks.tap import Call

DIFFERS = "gives other numbers a few positions at a time than on the whole sequence"


class Cuts(NamedTuple):
    """How a proof goes through its tokens."""

    read: np.ndarray  # each row's number of positions before the first step
    steps: Sequence[int]  # how many positions each step takes

    @classmethod
    def after_prompts(cls, length: int) -> "Cuts":
        """One row steps at the end and one near the start, as rows of a real batch differ."""
        steps = min(2, length)  # the second shows whether the first has left the right state
        return cls(np.array([length - steps, min(2, length - steps)]), [1] * steps)

    @classmethod
    def from_the_start(cls, length: int) -> "Cuts":
        steps = [1, 2, length - 8, 3, 1, 1] if length > 8 else [1, length - 2, 1]
        return cls(np.zeros(2, int), steps if length > 2 else [1] * length)


class Proof:
    """`tokens` is (rows, length), and `others` has one row of each other input.

    A call may differ at the positions of a `padding` token, and is then put in `inexact`.
    """

    def __init__(
        self,
        model: Model,
        plan: Plan,
        others: list[Any],
        tokens: np.ndarray,
        tolerance: float,
        padding: int | None = None,
    ) -> None:
        self.model, self.plan, self.others, self.tokens = model, plan, others, tokens
        self.tolerance, self.is_padding = tolerance, tokens == padding
        self.expected = dict(paired(plan.root, model.record(others, tokens)))
        self.inexact: list[Site] = []

    def mend(self, cuts: Cuts) -> bool:
        """Gives each call that cannot step a safer strategy. Returns whether there was one."""
        changed = False
        while faults := self.faults(cuts):
            changed = True
            for site, fault in faults.items():
                if site in self.plan.root.in_use():
                    self._demote(site, fault)
        return changed

    def faults(self, cuts: Cuts, corrects_padding: bool = True) -> dict[Site, str]:
        """The calls whose steps differ, and how.

        A call that differs is given its right result, so those after it are judged on their own.
        Without `corrects_padding`, a fault shows that a later call reads an `inexact` position.
        """
        plan, length, self.inexact = self.plan, self.tokens.shape[1], []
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
                return call.run() if is_empty else self.expected[site].result

        def watch_step(site: Site, call: Call, serve: Callable[[], Any]) -> Any:
            whole, given = self.expected[site], flatten(call.arguments)
            if not self._agrees(given, whole.given, roles_read(site), at, or_padding=True):
                faults.setdefault(site.parent or site, DIFFERS)
            else:
                try:
                    made = flatten(result := serve())
                    if self._agrees(made, whole.made, site.made, at):
                        return result
                    if self._agrees(made, whole.made, site.made, at, or_padding=True):
                        self.inexact.append(site)
                        if not corrects_padding:
                            return result
                    else:
                        faults.setdefault(site, DIFFERS)
                except Exception as error:
                    faults.setdefault(site, f"raised {in_one_line(error)}")
            return refill(whole.result, picked(site.made, whole.made, as_int32(at)))

        # What follows a prompt must be of no use, so it is another row's.
        start, is_empty = cuts.read[:, None], not cuts.read.any()
        prompts = np.where(np.arange(length) <= start, self.tokens, self.tokens[::-1])
        if is_empty and not plan.needs_whole_length:
            prompts = prompts[:, : self.model.trial_length]
        run = self.model.on(self.others, prompts)
        caches = plan.prefill(run, as_int32(cuts.read), length, watch_prefill, is_empty)
        for steps in itertools.takewhile(lambda _: not faults, cuts.steps):
            at, start = start + np.arange(steps), start + steps
            run = self.model.on(self.others, np.take_along_axis(self.tokens, at, axis=1))
            _, caches = plan.step(run, caches, as_int32(at), watch_step)
        return faults

    def _agrees(
        self, found: Flat, whole: Flat, roles: list[Any], at: np.ndarray, or_padding: bool = False
    ) -> bool:
        is_padding = np.take_along_axis(self.is_padding, at, axis=1)

        def agrees(x: np.ndarray, expected: np.ndarray, role: Any) -> bool:
            if close(x, expected := role.pick_values(expected, at), self.tolerance):
                return True
            if not (or_padding and role.batched and x.shape == expected.shape):
                return False
            for axis in role.time if x.dtype.kind == "f" else ():
                others = [i for i in range(1, x.ndim) if i != axis]
                x = np.where(np.expand_dims(is_padding, others), expected, x)
            return close(x, expected, self.tolerance)

        return all(
            agrees(values(x), values(expected), role)
            for x, expected, role in zip(found, whole, roles, strict=False)
            if x is not None and expected is not None and role is not None and role.causal
        )

    def _demote(self, site: Site, fault: str) -> None:
        """To a derived step, else to its block's own cache, else to recomputing the call."""
        if isinstance(site.strategy, DeclaredStep | BlockCache):
            own = "`step`" if isinstance(site.strategy, DeclaredStep) else "cache"
            site.strategy, site.remark = None, f"its own {own} is not used, as it {fault}"
            return
        block: Site | None = site
        while block:
            if block.strategy is None and not block.has_tried_own_cache:
                block.has_tried_own_cache = True
                block.strategy = BlockCache.of(self.expected[block], self.tolerance)
                if block.strategy:
                    return
            block = block.parent
        holder = site
        while holder.parent and (
            isinstance(holder.strategy, Recompute) or not Recompute.fits(holder)
        ):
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
