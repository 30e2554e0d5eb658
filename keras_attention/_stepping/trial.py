"""Gives a safer strategy to each call that cannot step, and confirms the plan on random tokens."""

import itertools
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_attention._backend.tensors import as_int32
from keras_attention._hooks.tap import Call
from keras_attention._stepping.model import SequenceModel
from keras_attention._stepping.plan import Plan
from keras_attention._stepping.roles import Flat, agree_at, flatten, picked, refill
from keras_attention._stepping.sites import Record, Site
from keras_attention._stepping.strategies.declared import DeclaredStep
from keras_attention._stepping.strategies.general import Recompute
from keras_attention._stepping.strategies.hub import BlockCache

DIFFERS = "gives other numbers a few positions at a time than on the whole sequence"
Faults = dict[Site, str]  # calls that cannot step as planned, and why


class Cuts(NamedTuple):
    """How a trial goes through its tokens."""

    read: np.ndarray  # each row's number of positions before the first step
    steps: Sequence[int]  # how many positions each step takes

    @classmethod
    def after_prompts(cls, length: int) -> "Cuts":
        """One row steps at the end and one near the start, as rows of a real batch differ."""
        steps = min(2, length)  # the second shows whether the first has left the right state
        return cls(np.array([length - steps, min(2, length - steps)]), [1] * steps)

    @classmethod
    def in_chunks(cls, length: int) -> "Cuts":
        return cls(np.zeros(2, int), [1, length - 4, 2, 1] if length > 4 else [1] * length)


class Trial:
    """`whole` is a pass over the model's trial tokens, with its present weights."""

    def __init__(self, model: SequenceModel, plan: Plan, whole: Record) -> None:
        self.model, self.plan, self.expected = model, plan, dict(paired(plan.root, whole))

    def confirm(self, cuts: Cuts, known: Faults | None = None) -> bool:
        """Changes the plan until no fault is left. Returns whether there was one."""
        changed = False
        while faults := known or self._faults_of_structure() or self._faults_of_steps(cuts):
            changed, known = True, None
            for site, fault in faults.items():
                if site.is_in_use:
                    self._demote(site, fault)
        return changed

    def _faults_of_structure(self) -> Faults:
        faults = {}
        for site in self.plan.root.in_use():
            if site not in self.expected:
                faults[site.parent or site] = "calls other layers on a longer input"
            elif site.strategy is None and site.mixes:
                faults[site] = site.mixes
            elif site.strategy is None:
                continue
            elif reason := site.strategy.unsupported_label(site):
                faults.setdefault(site.parent or site, reason)
            elif reason := site.strategy.unsupported_argument(self.expected[site].call):
                faults[site] = reason
        return faults

    def _faults_of_steps(self, cuts: Cuts) -> Faults:
        """A call that differs is given its right result, so those after it are judged alone."""
        model, plan, faults = self.model, self.plan, Faults()
        if isinstance(plan.root.strategy, Recompute):
            return faults

        def agrees(found: Flat, whole: Flat, roles: list[Any]) -> bool:
            return agree_at(found, whole, roles, at, model.tolerance)

        def watch_prefill(site: Site, call: Call, serve: Callable[[], Any]) -> Any:
            try:
                return serve()
            except Exception as error:  # of any kind, as it is the user's code
                faults.setdefault(site, f"raised {in_one_line(error)}")
                return self.expected[site].result

        def watch_step(site: Site, call: Call, serve: Callable[[], Any]) -> Any:
            whole = self.expected[site]
            if not agrees(flatten(call.arguments), whole.given, roles_read(site)):
                faults.setdefault(site.parent or site, DIFFERS)
            else:
                try:
                    roles = site.strategy.gives(site) if site.strategy else site.made
                    if agrees(flatten(result := serve()), whole.made, roles):
                        return result
                    faults.setdefault(site, DIFFERS)
                except Exception as error:
                    faults.setdefault(site, f"raised {in_one_line(error)}")
            return refill(whole.result, picked(site.made, whole.made, as_int32(at)))

        # What follows a prompt must be of no use, so it is another row's.
        tokens, length, start = model.trial_tokens, model.trial_length, cuts.read[:, None]
        run = model.on(np.where(np.arange(length) <= start, tokens, tokens[::-1]))
        caches = plan.prefill(run, as_int32(cuts.read), length, watch_prefill, not start.any())
        for steps in itertools.takewhile(lambda _: not faults, cuts.steps):
            at, start = start + np.arange(steps), start + steps
            run = model.on(np.take_along_axis(tokens, at, axis=1), at)
            _, caches = plan.step(run, caches, as_int32(at), watch_step)
        return faults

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
                block.strategy = BlockCache.of(block, self.expected[block], self.model.tolerance)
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
    read = site.strategy.reads(site) if site.strategy else itertools.repeat(True)
    return [role if wanted else None for role, wanted in zip(site.given, read, strict=False)]
