"""Runs the passes of one derived model: sizes them, compiles them, and picks the result."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention._backend import compiling
from keras_attention._backend.keras_private import all_layers
from keras_attention._backend.modes import in_nnx_mode, is_for_xla, on_tensorflow
from keras_attention._backend.tensors import smaller, to_numpy
from keras_attention._generation.passes import Attempt, CallInputs, Passes, Sizes
from keras_attention._generation.prompts import Prompts
from keras_attention._generation.step.causes import name_of
from keras_attention._generation.step.limits import Limits
from keras_attention._generation.step.model import Model
from keras_attention._generation.step.proof import in_one_line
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
        self.remarks: list[str] = []  # for the summary
        self.uses_xla = can_use_xla(model)
        self._compile()

    def _compile(self) -> None:
        passes, specs = self.passes, input_specs(self.passes.model)
        variables, uncached = (
            passes.model.layer.variables,
            functools.partial(passes.without_cache, alone=True),
        )
        self._cached_in_xla = compiling.for_each_shape(self._cached_at_width, variables)
        self._cached, self._uncached = (
            compiling.for_all_shapes(functools.partial(self._run, x), specs, self._without_a_graph)
            for x in (passes.with_cache, uncached)
        )

    def _without_a_graph(self, error: Exception) -> None:
        self.remarks.append(f"It runs without a graph, which raised {in_one_line(error)}")

    def from_python(self, given: CallInputs) -> SearchResult:
        limit, batch = int(given.limit), len(given.prompts.lengths)
        if not batch or not limit:
            lengths = ops.zeros((batch,), "int32")
            return SearchResult(ops.zeros((batch, limit), "int32"), lengths, ops.zeros((batch,)))
        given = given._replace(limit=ops.convert_to_tensor(limit, "int32"))
        attempt, budget = None, min(limit, FIRST_BUDGET) if self._may_end_early else limit
        while attempt is None or not attempt.is_done:
            attempt, used = self._attempt(given, budget)
            if attempt is None or not to_numpy(attempt.is_confirmed).all():
                return self._without_a_cache(given, attempt)
            budget = min(limit, GROWTH * used)
        return attempt.result_of_width(limit, self.passes.options.ends)

    def _attempt(self, given: CallInputs, budget: int) -> tuple[Attempt | None, int]:
        """With room for at least `budget` tokens, and how many that was. None if no cache can."""
        before = int(to_numpy(given.prompts.lengths).max()) - 1  # the last token is never read
        capacity = before + budget
        if self.uses_xla:
            capacity = max(LEAST_CAPACITY, 1 << (capacity - 1).bit_length())
        self._explore(capacity)
        self._fitted(given, budget)
        capacity = self.passes.findings.fixed_length or self.limits.clip(capacity)
        if capacity < before + budget:
            return None, 0
        budget = min(int(given.limit), capacity - before)
        given = given._replace(budget=ops.convert_to_tensor(budget, "int32"))
        if self.uses_xla:
            prompts = given.prompts._replace(
                tokens=given.prompts.resized(capacity, self.passes.filler)
            )
            try:
                return self._cached_in_xla(given._replace(prompts=prompts)), budget
            except compiling.xla_refusals() as error:
                self.uses_xla = False
                self.remarks.append(f"It runs without XLA, which raised {in_one_line(error)}")
        return self._cached(given), budget

    def _without_a_cache(self, given: CallInputs, failed: Attempt | None) -> SearchResult:
        result = self._uncached(self._fitted(given._replace(budget=given.limit), given.limit))
        if failed is None:
            cause, fix = self._unsteady(), "Keep the prompt and `max_new_tokens` within that."
        else:
            # A row that has no text either way, as when the rules leave no token, is no fault.
            rows = np.flatnonzero(~to_numpy(failed.is_confirmed) & (to_numpy(result.lengths) > 0))
            if not len(rows):
                return result
            if not self.reruns:
                layer = name_of(self.passes.faulty_layer(given, failed.result, int(rows[0])))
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

    def in_a_trace(self, given: CallInputs) -> SearchResult:
        width, for_xla = given.prompts.tokens.shape[1], is_for_xla()
        is_known = width is not None and isinstance(given.limit, int)
        farthest = width + given.limit - 1 if is_known else FARTHEST_TRIAL
        self._explore(farthest)
        given = self._fitted(given, given.limit)
        is_steady = True
        if steady := self.limits.steady:
            is_steady = ops.shape(given.prompts.tokens)[1] + given.limit - 1 <= steady
            if steady < farthest:
                then = "is that of a padded input" if for_xla else "is made without a cache (slow)"
                warnings.warn(f"{self._unsteady()}. Past that, the text {then}.", stacklevel=4)

        is_short = isinstance(given.limit, int) and given.limit <= FIRST_BUDGET
        if for_xla or is_short or not self._may_end_early:
            attempt = self._run(self.passes.with_cache, given, is_static=for_xla or is_known)
        else:
            attempt = self._attempts_in_a_graph(given)
        uncached = functools.partial(self.passes.without_cache, alone=not for_xla)
        return SearchResult(
            *ops.cond(
                ops.logical_and(ops.all(attempt.is_confirmed), is_steady),
                lambda: (*attempt.result,),
                lambda: (*self._run(uncached, given, is_static=for_xla or is_known),),
            )
        )

    def _attempts_in_a_graph(self, given: CallInputs) -> Attempt:
        def attempt(carry: tuple[Any, Attempt]) -> tuple[Any, Attempt]:
            budget = ops.minimum(carry[0], given.limit)
            return GROWTH * budget, self._run(self.passes.with_cache, given._replace(budget=budget))

        def needs_more(carry: tuple[Any, Attempt]) -> Any:
            return ops.logical_and(
                ops.logical_not(carry[1].is_done), ops.all(carry[1].is_confirmed)
            )

        none_yet = Attempt.empty(ops.shape(given.prompts.lengths)[0], given.limit)
        return loop(needs_more, attempt, (ops.convert_to_tensor(FIRST_BUDGET, "int32"), none_yet))[
            1
        ]

    @property
    def _may_end_early(self) -> bool:
        return bool(self.passes.options.ends) and not self.passes.findings.fixed_length

    def _run(
        self,
        function: Callable[[CallInputs, Sizes], Any],
        given: CallInputs,
        is_static: bool = False,
    ) -> Any:
        prompts = given.prompts
        longest = ops.shape(prompts.tokens)[1] if is_static else ops.max(prompts.lengths, initial=1)
        capacity = self.passes.findings.fixed_length or longest + given.budget - 1
        if most := self.limits.positions:
            capacity, longest = smaller(capacity, most), smaller(longest, most)
        given = given._replace(prompts=prompts._replace(tokens=prompts.tokens[:, :longest]))
        with compiling.unchanging(self.passes.model.layer):
            return function(given, Sizes(capacity, given.limit, is_static))

    def _cached_at_width(self, given: CallInputs) -> Attempt:
        width = given.prompts.tokens.shape[1]
        with compiling.unchanging(self.passes.model.layer):
            return self.passes.with_cache(given, Sizes(width, width))

    def _explore(self, length: int) -> None:
        if self.limits.explore(length):
            self._compile()

    def _fitted(self, given: CallInputs, new_tokens: Any) -> CallInputs:
        """Refuses a text that would outgrow the model's positions."""
        if (most := self.limits.positions) is None:
            return given
        message = (
            f"The model has {most:,} positions, too few for the prompt and `max_new_tokens` "
            f"more: together they may be {most + 1:,}, as the last token is never read. "
            f"{self.limits.error}"
        )
        fits = given.prompts.lengths + new_tokens - 1 <= most
        return given._replace(prompts=given.prompts.requiring(fits, message))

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


def input_specs(model: Model) -> CallInputs:
    spec = keras.KerasTensor
    others = [spec((None, *x.shape[1:]), x.dtype) for x in model.other_specs]
    prompts = Prompts(spec((None, None), "int32"), spec((None,), "int32"), spec((None,), "bool"))
    return CallInputs(others, prompts, *(spec((), "int32") for _ in range(3)))
