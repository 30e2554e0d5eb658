"""Runs the passes of one derived model: sizes them, compiles them, and picks the result."""

import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention._core.tensorflow_ops import is_for_xla, on_tensorflow
from keras_attention._core.tensors import smaller, to_numpy
from keras_attention._decoding import compiled
from keras_attention._decoding.common import SearchResult
from keras_attention._decoding.derived.model import Model
from keras_attention._decoding.passes import Job, Passes, Room
from keras_attention._decoding.prompts import Prompts
from keras_attention._layers.keras_private import all_layers

LEAST_CAPACITY = 32
FARTHEST_TRIAL = 2048  # for the end of a model's positions, where a graph's lengths are unknown


class Runner:
    def __init__(self, passes: Passes) -> None:
        self.passes, model = passes, passes.model
        self.reruns = 0
        self.most = model.length or passes.findings.fixed_length  # positions, as far as is known
        self.tried = 1
        # XLA would compile again for each length of a source, so there one graph serves all.
        is_known = all(None not in x.shape[1:] for x in model.other_specs)
        can_compile = all(x.supports_jit for x in all_layers(model.layer))
        self.uses_xla = (is_known and can_compile) or not on_tensorflow()
        self._derived_in_xla = compiled.for_each_shape(
            self._derived_at_width, model.layer.variables
        )
        specs = job_specs(model)
        self._derived = compiled.for_all_shapes(lambda job: self._run(passes.derived, job), specs)
        again = functools.partial(passes.again, alone=True)
        self._again = compiled.for_all_shapes(lambda job: self._run(again, job), specs)

    def from_python(self, job: Job) -> SearchResult:
        limit, longest = int(job.limit), int(to_numpy(job.prompts.lengths).max(initial=1))
        if not len(job.prompts.lengths):
            empty = job.prompts.lengths
            return SearchResult(ops.zeros((0, limit), "int32"), empty, ops.cast(empty, "float32"))
        needed = longest + limit - 1  # the last token is never read
        capacity = max(LEAST_CAPACITY, 1 << (needed - 1).bit_length()) if self.uses_xla else needed
        job = self._fitted(job._replace(limit=ops.convert_to_tensor(limit, "int32")), capacity)
        if self.uses_xla:
            width = self.passes.findings.fixed_length or min(capacity, self.most or capacity)
            prompts = job.prompts._replace(tokens=job.prompts.resized(width, self.passes.filler))
            try:
                result, is_confirmed = self._derived_in_xla(job._replace(prompts=prompts))
            except compiled.xla_refusals():
                self.uses_xla = False
        if not self.uses_xla:
            result, is_confirmed = self._derived(job)
        if not is_confirmed:
            self.reruns += 1
            result = self._again(job)
        return SearchResult(result.ids[:, :limit], *result[1:])

    def in_a_trace(self, job: Job) -> SearchResult:
        width, is_static = job.prompts.tokens.shape[1], is_for_xla()
        is_known = width is not None and isinstance(job.limit, int)
        job = self._fitted(job, width + job.limit - 1 if is_known else FARTHEST_TRIAL)
        size = functools.partial(self._run, job=job, is_static=is_static or is_known)
        result, is_confirmed = size(self.passes.derived)
        again = functools.partial(self.passes.again, alone=not is_static)
        return SearchResult(*ops.cond(is_confirmed, lambda: (*result,), lambda: (*size(again),)))

    def _run(self, function: Any, job: Job, is_static: bool = False) -> Any:
        prompts = job.prompts
        longest = ops.shape(prompts.tokens)[1] if is_static else ops.max(prompts.lengths, initial=1)
        capacity = self.passes.findings.fixed_length or longest + job.limit - 1
        if self.most:
            capacity, longest = (smaller(x, self.most) for x in (capacity, longest))
        job = job._replace(prompts=prompts._replace(tokens=prompts.tokens[:, :longest]))
        with compiled.unchanging():
            return function(job, Room(capacity, job.limit, is_static))

    def _derived_at_width(self, job: Job) -> Any:
        width = job.prompts.tokens.shape[1]
        with compiled.unchanging():
            return self.passes.derived(job, Room(width, width))

    def _fitted(self, job: Job, wanted: int) -> Job:
        """Refuses a text that would outgrow the model's positions."""
        self._try_up_to(wanted)
        if self.most is None:
            return job
        message = (
            f"The model has {self.most:,} positions, too few for the prompt and `max_new_tokens` "
            f"more: together they may be {self.most + 1:,}, as the last token is never read."
        )
        fits = job.prompts.lengths + job.limit - 1 <= self.most
        return job._replace(prompts=job.prompts.requiring(fits, message))

    def _try_up_to(self, length: int) -> None:
        """A table of positions ends somewhere, and under XLA a lookup past its end is silent."""
        if (
            self.most
            or length <= self.tried
            or not self.passes.findings.plan.may_run_out_of_positions
        ):
            return
        too_long = None
        while length > self.tried:
            self.tried, too_long = (
                (length, too_long) if self._takes(length) else (self.tried, length)
            )
            length = (self.tried + (too_long or 0)) // 2
        self.most = self.tried if too_long else None

    def _takes(self, length: int) -> bool:
        with compiled.right_now(), compiled.unchanging():
            try:
                return not np.isnan(to_numpy(self.passes.at_last_position(length))).any()
            except Exception:  # of any kind, as it is the user's code
                return False


def job_specs(model: Model) -> Job:
    others = [keras.KerasTensor((None, *x.shape[1:]), x.dtype) for x in model.other_specs]
    row, number = (None,), keras.KerasTensor((), "int32")
    prompts = (
        keras.KerasTensor(*x) for x in (((None, None), "int32"), (row, "int32"), (row, "bool"))
    )
    return Job(others, Prompts(*prompts), number, number)
