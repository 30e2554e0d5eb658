"""Runs the passes of one derived model: sizes them, compiles them, and picks the result."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention._backend import compiling as compiled
from keras_attention._backend.keras_private import all_layers
from keras_attention._backend.modes import in_nnx_mode, is_for_xla, on_tensorflow
from keras_attention._backend.tensors import smaller, to_numpy
from keras_attention._generation.passes import Attempt, Job, Passes, Room
from keras_attention._generation.prompts import Prompts
from keras_attention._generation.step.causes import name_of
from keras_attention._generation.step.limits import Limits
from keras_attention._generation.step.model import Model
from keras_attention._search.common import SearchResult, loop

LEAST_CAPACITY = 32
# Most texts end long before a generous `max_new_tokens`. So the first attempt has room for this
# many tokens, and a search that fills its room starts again with some times as much.
FIRST_BUDGET, GROWTH = 256, 4
FARTHEST_TRIAL = 2048  # for the end of a model's positions, where a graph's lengths are unknown


class Runner:
    def __init__(self, passes: Passes, limits: Limits) -> None:
        self.passes, self.limits, model = passes, limits, passes.model
        self.reruns = 0
        self.uses_xla = can_use_xla(model)
        self._compile()

    def _compile(self) -> None:
        passes, specs = self.passes, job_specs(self.passes.model)
        variables, again = passes.model.layer.variables, functools.partial(passes.again, alone=True)
        self._derived_in_xla = compiled.for_each_shape(self._derived_at_width, variables)
        self._derived = compiled.for_all_shapes(lambda job: self._run(passes.derived, job), specs)
        self._again = compiled.for_all_shapes(lambda job: self._run(again, job), specs)

    def from_python(self, job: Job) -> SearchResult:
        limit, batch = int(job.limit), len(job.prompts.lengths)
        if not batch or not limit:
            lengths = ops.zeros((batch,), "int32")
            return SearchResult(ops.zeros((batch, limit), "int32"), lengths, ops.zeros((batch,)))
        job = job._replace(limit=ops.convert_to_tensor(limit, "int32"))
        attempt, budget = None, min(limit, FIRST_BUDGET) if self._may_end_early else limit
        while attempt is None or not attempt.is_done:
            attempt, used = self._attempt(job, budget)
            if attempt is None or not to_numpy(attempt.is_confirmed).all():
                return self._without_a_cache(job, attempt)
            budget = min(limit, GROWTH * used)
        return attempt.result_of_width(limit, self.passes.options.ends)

    def _attempt(self, job: Job, budget: int) -> tuple[Attempt | None, int]:
        """With room for at least `budget` tokens, and how many that was. None if no cache can."""
        before = int(to_numpy(job.prompts.lengths).max()) - 1  # the last token is never read
        capacity = before + budget
        if self.uses_xla:
            capacity = max(LEAST_CAPACITY, 1 << (capacity - 1).bit_length())
        self._explore(capacity)
        self._fitted(job, budget)
        capacity = self.passes.findings.fixed_length or self.limits.clip(capacity)
        if capacity < before + budget:
            return None, 0
        budget = min(int(job.limit), capacity - before)
        job = job._replace(budget=ops.convert_to_tensor(budget, "int32"))
        if self.uses_xla:
            prompts = job.prompts._replace(tokens=job.prompts.resized(capacity, self.passes.filler))
            try:
                return self._derived_in_xla(job._replace(prompts=prompts)), budget
            except compiled.xla_refusals():
                self.uses_xla = False
        return self._derived(job), budget

    def _without_a_cache(self, job: Job, failed: Attempt | None) -> SearchResult:
        result = self._again(self._fitted(job._replace(budget=job.limit), job.limit))
        if failed is None:
            cause, fix = self._unsteady(), "Keep the prompt and `max_new_tokens` within that."
        else:
            # A row that has no text either way, as when the rules leave no token, is no fault.
            rows = np.flatnonzero(~to_numpy(failed.is_confirmed) & (to_numpy(result.lengths) > 0))
            if not len(rows):
                return result
            if not self.reruns:
                layer = name_of(self.passes.faulty_layer(job, failed.result, int(rows[0])))
                cause = f"{layer} gives other numbers from a cache than on the whole text"
                fix = (
                    "If it is given a window that is built by hand, use `sliding_window`. If the "
                    "model generates its padding id, put that in `suppress_ids`."
                )
        if not self.reruns:
            warnings.warn(
                f"{cause}, so the whole model was run for every token. The text is right, but "
                f"slow to make. {fix}",
                stacklevel=5,
            )
        self.reruns += 1
        return result

    def in_a_trace(self, job: Job) -> SearchResult:
        width, for_xla = job.prompts.tokens.shape[1], is_for_xla()
        is_known = width is not None and isinstance(job.limit, int)
        farthest = width + job.limit - 1 if is_known else FARTHEST_TRIAL
        self._explore(farthest)
        job = self._fitted(job, job.limit)
        is_steady = True
        if steady := self.limits.steady:
            is_steady = ops.shape(job.prompts.tokens)[1] + job.limit - 1 <= steady
            if steady < farthest:
                then = "is that of a padded input" if for_xla else "is made without a cache (slow)"
                warnings.warn(f"{self._unsteady()}. Past that, the text {then}.", stacklevel=4)

        is_short = isinstance(job.limit, int) and job.limit <= FIRST_BUDGET
        if for_xla or is_short or not self._may_end_early:
            attempt = self._run(self.passes.derived, job, is_static=for_xla or is_known)
        else:
            attempt = self._attempts_in_a_graph(job)
        again = functools.partial(self.passes.again, alone=not for_xla)
        return SearchResult(
            *ops.cond(
                ops.logical_and(ops.all(attempt.is_confirmed), is_steady),
                lambda: (*attempt.result,),
                lambda: (*self._run(again, job, is_static=for_xla or is_known),),
            )
        )

    def _attempts_in_a_graph(self, job: Job) -> Attempt:
        def attempt(carry: tuple[Any, Attempt]) -> tuple[Any, Attempt]:
            budget = ops.minimum(carry[0], job.limit)
            return GROWTH * budget, self._run(self.passes.derived, job._replace(budget=budget))

        def needs_more(carry: tuple[Any, Attempt]) -> Any:
            return ops.logical_and(
                ops.logical_not(carry[1].is_done), ops.all(carry[1].is_confirmed)
            )

        none_yet = Attempt.empty(ops.shape(job.prompts.lengths)[0], job.limit)
        return loop(needs_more, attempt, (ops.convert_to_tensor(FIRST_BUDGET, "int32"), none_yet))[
            1
        ]

    @property
    def _may_end_early(self) -> bool:
        return bool(self.passes.options.ends) and not self.passes.findings.fixed_length

    def _run(self, function: Callable[[Job, Room], Any], job: Job, is_static: bool = False) -> Any:
        prompts = job.prompts
        longest = ops.shape(prompts.tokens)[1] if is_static else ops.max(prompts.lengths, initial=1)
        capacity = self.passes.findings.fixed_length or longest + job.budget - 1
        if most := self.limits.positions:
            capacity, longest = smaller(capacity, most), smaller(longest, most)
        job = job._replace(prompts=prompts._replace(tokens=prompts.tokens[:, :longest]))
        with compiled.unchanging(self.passes.model.layer):
            return function(job, Room(capacity, job.limit, is_static))

    def _derived_at_width(self, job: Job) -> Attempt:
        width = job.prompts.tokens.shape[1]
        with compiled.unchanging(self.passes.model.layer):
            return self.passes.derived(job, Room(width, width))

    def _explore(self, length: int) -> None:
        if self.limits.explore(length):
            self._compile()

    def _fitted(self, job: Job, new_tokens: Any) -> Job:
        """Refuses a text that would outgrow the model's positions."""
        if (most := self.limits.positions) is None:
            return job
        message = (
            f"The model has {most:,} positions, too few for the prompt and `max_new_tokens` "
            f"more: together they may be {most + 1:,}, as the last token is never read."
        )
        fits = job.prompts.lengths + new_tokens - 1 <= most
        return job._replace(prompts=job.prompts.requiring(fits, message))

    def _unsteady(self) -> str:
        layer, steady = name_of(self.limits.unsteady_layer), self.limits.steady
        return f"{layer} changes its earlier outputs once the input has over {steady:,} tokens"


def can_use_xla(model: Model) -> bool:
    parts = all_layers(model.layer)
    if not on_tensorflow():  # Keras's recurrent layers set attributes in every call
        return not (in_nnx_mode() and any(isinstance(x, keras.layers.RNN) for x in parts))
    # XLA would compile again for each length of a source, so there one graph serves all.
    is_known = all(None not in x.shape[1:] for x in model.other_specs)
    return is_known and all(x.supports_jit for x in parts)


def job_specs(model: Model) -> Job:
    spec = keras.KerasTensor
    others = [spec((None, *x.shape[1:]), x.dtype) for x in model.other_specs]
    prompts = Prompts(spec((None, None), "int32"), spec((None,), "int32"), spec((None,), "bool"))
    return Job(others, prompts, *(spec((), "int32") for _ in range(3)))
