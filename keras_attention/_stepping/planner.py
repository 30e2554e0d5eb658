"""A model's plan, which is made once and then kept right for ever longer sequences."""

import functools
import threading
from collections.abc import Callable

from keras_attention._stepping import refusals
from keras_attention._stepping.first_call import first_call
from keras_attention._stepping.long_trial import LongTrial, sites_that_see_the_length
from keras_attention._stepping.model import SequenceModel
from keras_attention._stepping.padded_queries import risky_attention
from keras_attention._stepping.planning import first_plan
from keras_attention._stepping.step import DerivedStep
from keras_attention._stepping.trial import Cuts, Faults, Trial

FARTHEST_TRIAL = 2048  # where the length is not known in advance
LOCK = threading.RLock()  # or one thread's plan could replace a newer one of another's


class Planner:
    """`pad_id` is no token of a trial. `with_masks` says that steps may be given masks.

    Their outputs at padded positions are then of no use. Otherwise every output counts.
    """

    def __init__(self, model: SequenceModel, pad_id: int | None, with_masks: bool) -> None:
        refusals.refuse_stateful(model)
        self.model, self._with_masks = model, with_masks
        with model.trial_scope():
            first_call(model, pad_id, with_masks)
            self.plan = first_plan(model, with_masks)
            self._cuts = [Cuts.after_prompts(model.trial_length)]
            Trial(model, self.plan, self.plan.root.record).confirm(self._cuts[0])
        self.positions = model.fixed_length  # the most, if that is known
        self.error = ""  # which showed where the positions end
        # Past this length the earlier outputs change, as with Phi-3's rotary scaling.
        self.steady: int | None = None
        self.why_unsteady = ""
        self._tried = model.trial_length

    @property
    def step(self) -> DerivedStep:
        return DerivedStep(self.model, self.plan, risky_attention(self.plan, self._with_masks))

    @property
    def trusted_length(self) -> int | None:
        """Up to which the plan is known to be right. None if it is for any that the model takes."""
        is_whole = self._tried >= (self.positions or self._tried + 1)
        return (
            None
            if is_whole or not sites_that_see_the_length(self.model, self.plan)
            else self._tried
        )

    def clip(self, length: int) -> int:
        """The nearest length at which a cache can give the whole model's result."""
        return min(length, self.positions or length, self.steady or length)

    def describe(self) -> list[str]:
        """The lines of a summary."""
        rows = self.plan.describe()
        width = max(len(name) for name, _ in rows)
        lines = [f"{name:{width}}  {how}" for name, how in rows]
        return [*lines, *self.model.remarks, *filter(None, [self.error, self.why_unsteady])]

    def allow_chunks(self) -> None:
        """For steps of several positions, from an empty cache."""
        with LOCK:
            if len(self._cuts) == 1:
                self._cuts.append(Cuts.in_chunks(self.model.trial_length))
                with self.model.trial_scope():
                    self._confirm({})
                self._tried = self.model.trial_length

    def explore(self, length: int) -> None:
        """Makes the plan right for this length, or finds out that the model ends before it."""
        length, model = self.clip(length), self.model
        if length <= self._tried or not sites_that_see_the_length(model, self.plan):
            return
        with LOCK, model.trial_scope():
            while self._tried < length and self._explore(length):
                length = self.clip(length)
            self._tried = max(self._tried, self.clip(length))

    def _explore(self, length: int) -> bool:
        """Returns whether it has changed the plan."""
        steps = [2, 1] if len(self._cuts) > 1 else [1]
        trial = functools.cache(lambda n: LongTrial(self.model, self.plan, n, steps))
        short = trial(self.model.trial_length)
        longest = last_where(lambda n: not trial(n).error, self._tried, length)
        if longest < length:
            self.positions, self.error = longest, trial(longest + 1).error
        steady = last_where(lambda n: not trial(n).first_change(short), self._tried, longest)
        if steady < longest and (site := trial(steady + 1).first_change(short)):
            self.steady, name = steady, refusals.name_of(site.layer)
            self.why_unsteady = (
                f"{name} changes its earlier outputs once the input has over {steady:,} tokens."
            )
        faults = trial(steady).faults_beside(short)
        return bool(faults) and self._confirm(faults)

    def _confirm(self, faults: Faults) -> bool:
        """On a copy, since caches and compiled code may still follow the plan as it was."""
        plan = self.plan.copy()
        twins = dict(zip(self.plan.root.walk(), plan.root.walk(), strict=True))
        trial = Trial(self.model, plan, self.model.record(self.model.trial_tokens))
        changed = trial.confirm(self._cuts[-1], {twins[x]: why for x, why in faults.items()})
        while changed and any(trial.confirm(cuts) for cuts in self._cuts):
            continue
        self.plan = plan if changed else self.plan
        return changed


def last_where(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The largest number up to `high` for which `holds`, by bisection. It holds for `low`."""
    if low == high or holds(high):
        return high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
