"""Runs a whole call: sizes it, compiles it, and picks the checked result."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention._backend import compiling
from keras_attention._backend.modes import is_for_xla
from keras_attention._backend.tensors import Nest, smaller, to_numpy
from keras_attention._generation.compiler import Compiler
from keras_attention._generation.language_model import LanguageModel
from keras_attention._generation.options import NUMBERS, Options
from keras_attention._generation.passes import Attempt, Passes, Vocabulary
from keras_attention._generation.pieces import Pieces, rounded_up
from keras_attention._generation.prompts import Prompts
from keras_attention._generation.searching import CallInputs, Sizes
from keras_attention._generation.step.causes import name_of
from keras_attention._generation.step.limits import FARTHEST_TRIAL, Limits
from keras_attention._generation.step.trial import derive
from keras_attention._search.common import Texts, check_ids, while_loop

# Most texts end long before a generous `max_new_tokens`. So the first attempt has room for this
# many tokens, and a search that fills its room starts again with some times as much.
FIRST_BUDGET, GROWTH = 256, 4


class Runner:
    """All that is known of one model, and all that has been compiled for it."""

    def __init__(self, model: LanguageModel, pad_id: int | None) -> None:
        findings = derive(model, pad_id)
        self.model, self.vocabulary = model, Vocabulary.of(model, findings, pad_id)
        padding = pad_id if pad_id in range(self.vocabulary.inputs) else 0
        self.limits, self.compiler = Limits(model, findings, padding), Compiler(model)
        self.reruns, self._has_warned_of_softmax = 0, False

    def check(self, options: Options) -> None:
        vocabulary = self.vocabulary
        check_ids("end_id", options.ends, vocabulary.outputs)
        check_ids("suppress_ids", options.suppress_ids, vocabulary.outputs)
        check_ids("stop_sequences", sum(options.stop_sequences, ()), vocabulary.outputs)
        lacks_logits = vocabulary.gives_probabilities or vocabulary.gives_log_probabilities
        may_penalize = ops.is_tensor(options.repetition_penalty) or options.repetition_penalty != 1
        # Beam search penalizes log-probabilities in any case.
        if lacks_logits and may_penalize and options.beam_size == 1:
            if not self._has_warned_of_softmax:
                warnings.warn(
                    "The model ends in a softmax, so `repetition_penalty` applies to "
                    "log-probabilities. That gives another text than it does on logits. To "
                    "penalize the logits, give `Generator` a model that ends before the softmax.",
                    stacklevel=4,
                )
            self._has_warned_of_softmax = True

    def passes(self, options: Options) -> Passes:
        return Passes(self.model, self.limits.findings, self.vocabulary, options)

    def first_budget(self, options: Options, limit: int) -> int:
        return min(limit, FIRST_BUDGET) if self._may_end_early(options) else limit

    def fitted(self, given: CallInputs, new_tokens: Any) -> CallInputs:
        """Refuses a text that would outgrow the model's positions."""
        if (most := self.limits.positions) is None:
            return given
        message = (
            f"The model has {most:,} positions, too few for the prompt and `max_new_tokens` "
            f"more: together they may be {most + 1:,}, as the last token is never read. "
        )
        message += " ".join([*self.limits.findings.remarks, self.limits.error])
        fits = given.prompts.lengths + new_tokens - 1 <= most
        return given._replace(prompts=given.prompts.requiring(fits, message))

    def from_python(self, options: Options, given: CallInputs) -> Texts:
        limit = int(given.limit)
        attempt, budget = None, self.first_budget(options, limit)
        while attempt is None or not attempt.is_done:
            attempt, used = self._attempt(options, given, budget)
            if attempt is None or not to_numpy(attempt.is_confirmed).all():
                return self._without_a_cache(options, given, attempt)
            budget = min(limit, GROWTH * used)
        return attempt.texts.of_width(limit, options.filler)

    def _attempt(
        self, options: Options, given: CallInputs, budget: int
    ) -> tuple[Attempt | None, int]:
        """With room for at least `budget` tokens, and how many that was. None if no cache can."""
        before = int(to_numpy(given.prompts.lengths).max()) - 1  # the last token is never read
        capacity = rounded_up(before + budget) if self.compiler.uses_xla else before + budget
        self.limits.explore(capacity)
        self.fitted(given, budget)
        capacity = self.limits.findings.fixed_length or self.limits.clip(capacity)
        if capacity < before + budget:
            return None, 0
        budget, passes = min(int(given.limit), capacity - before), self.passes(options)
        given = given._replace(budget=ops.convert_to_tensor(budget, "int32"))
        if self.compiler.uses_xla:
            pieces = Pieces(self.compiler, passes, capacity)
            return pieces.with_cache(self.padded(given, capacity)), budget
        return self._in_a_graph((passes.findings.plan, options), passes.with_cache)(given), budget

    def padded(self, given: CallInputs, width: int) -> CallInputs:
        tokens = given.prompts.resized(width, self.vocabulary.filler)
        return given._replace(prompts=given.prompts._replace(tokens=tokens))

    def _in_a_graph(self, key: Any, function: Callable[[CallInputs, Sizes], Any]) -> Any:
        run = functools.partial(self._run, function)
        return self.compiler.in_a_graph((key, self.limits.positions), run, input_specs(self.model))

    def _without_a_cache(
        self, options: Options, given: CallInputs, failed: Attempt | None
    ) -> Texts:
        passes = self.passes(options)
        uncached = self._in_a_graph(options, functools.partial(passes.without_cache, alone=True))
        texts: Texts = uncached(self.fitted(given._replace(budget=given.limit), given.limit))
        if failed is None:
            cause = self.limits.why_unsteady()
            fix = "Keep the prompt and `max_new_tokens` within that."
        else:
            # A row that has no text either way, as when the rules leave no token, is no fault.
            rows = np.flatnonzero(~to_numpy(failed.is_confirmed) & (to_numpy(texts.lengths) > 0))
            if not len(rows):
                return texts
            if not self.reruns:
                layer = name_of(passes.faulty_layer(given, failed.texts, int(rows[0])))
                cause = f"{layer} gives other numbers from a cache than on the whole text"
                fix = (
                    "If it is given a window that is built by hand, use `sliding_window`. If the "
                    "model generates its padding id, put that in `suppress_ids`."
                )
        if not self.reruns:
            warnings.warn(
                f"{cause}, so the whole model was run for every token. The text is right, but "
                f"slow to make. {fix}",
                stacklevel=6,
            )
        self.reruns += 1
        return texts

    def in_a_trace(self, options: Options, given: CallInputs) -> Texts:
        width, for_xla = given.prompts.tokens.shape[1], is_for_xla()
        is_known = width is not None and isinstance(given.limit, int)
        farthest = width + given.limit - 1 if is_known else FARTHEST_TRIAL
        self.limits.explore(farthest)
        given, passes, is_steady = self.fitted(given, given.limit), self.passes(options), True
        if steady := self.limits.steady:
            is_steady = ops.shape(given.prompts.tokens)[1] + given.limit - 1 <= steady
            if steady < farthest:
                then = "is that of a padded input" if for_xla else "is made without a cache (slow)"
                cause = self.limits.why_unsteady()
                warnings.warn(f"{cause}. Past that, the text {then}.", stacklevel=5)
        is_short = isinstance(given.limit, int) and given.limit <= FIRST_BUDGET
        if for_xla or is_short or not self._may_end_early(options):
            attempt = self._run(passes.with_cache, given, is_static=for_xla or is_known)
        else:
            attempt = self._attempts_in_a_graph(passes, given)
        uncached = functools.partial(passes.without_cache, alone=not for_xla)
        return Texts(
            *ops.cond(
                ops.logical_and(ops.all(attempt.is_confirmed), is_steady),
                lambda: (*attempt.texts,),
                lambda: (*self._run(uncached, given, is_static=for_xla or is_known),),
            )
        )

    def _attempts_in_a_graph(self, passes: Passes, given: CallInputs) -> Attempt:
        def attempt(carry: tuple[Any, Attempt]) -> tuple[Any, Attempt]:
            budget = ops.minimum(carry[0], given.limit)
            return GROWTH * budget, self._run(passes.with_cache, given._replace(budget=budget))

        def needs_more(carry: tuple[Any, Attempt]) -> Any:
            return ops.logical_not(carry[1].is_done) & ops.all(carry[1].is_confirmed)

        rows = (ops.shape(given.prompts.lengths)[0] * passes.options.num_results,)
        none_yet = Attempt(
            Texts.empty(rows, given.limit, 0), ops.ones(rows, "bool"), ops.zeros((), "bool")
        )
        _, last = while_loop(
            needs_more, attempt, (ops.convert_to_tensor(FIRST_BUDGET, "int32"), none_yet)
        )
        return last

    def _may_end_early(self, options: Options) -> bool:
        return (
            bool(options.ends or options.stop_sequences) and not self.limits.findings.fixed_length
        )

    def _run(
        self,
        function: Callable[[CallInputs, Sizes], Any],
        given: CallInputs,
        is_static: bool = False,
    ) -> Any:
        prompts = given.prompts
        longest = ops.shape(prompts.tokens)[1] if is_static else ops.max(prompts.lengths, initial=1)
        capacity = self.limits.findings.fixed_length or longest + given.budget - 1
        if most := self.limits.positions:
            capacity, longest = smaller(capacity, most), smaller(longest, most)
        given = given._replace(prompts=prompts._replace(tokens=prompts.tokens[:, :longest]))
        with compiling.unchanging(self.model.layer):
            return function(given, Sizes(capacity, given.limit, is_static))


def input_specs(model: LanguageModel) -> Nest:
    spec = keras.KerasTensor
    others = [spec((None, *x.shape[1:]), x.dtype) for x in model.other_specs]
    prompts = Prompts(spec((None, None), "int32"), spec((None,), "int32"), spec((None,), "bool"))
    numbers = {name: spec((), x.dtype) for name, x in NUMBERS.items()}
    count = spec((), "int32")
    return CallInputs(others, prompts, count, count, count, numbers)
