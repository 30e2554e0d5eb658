"""Runs a whole call: sizes it, compiles it, and does without a cache that cannot be right."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention._backend import compiling
from keras_attention._backend.modes import is_for_xla
from keras_attention._backend.tensors import Nest, Tensor, smaller, to_numpy
from keras_attention._generation.compiled import CompiledDecoder, rounded_up
from keras_attention._generation.compiler import Compiler
from keras_attention._generation.decoder import Decoder
from keras_attention._generation.language_model import LanguageModel, Vocabulary
from keras_attention._generation.options import NUMBERS, Options
from keras_attention._generation.prompts import Prompts
from keras_attention._generation.searching import CallInputs, Sizes
from keras_attention._search.common import Texts, check_ids, repeat_rows, while_loop
from keras_attention._stepping.padded_queries import why_padding_fails
from keras_attention._stepping.planner import FARTHEST_TRIAL, Planner

# Most texts end long before a generous `max_new_tokens`. So the first attempt has room for this
# many tokens, and a search that fills its room starts again with some times as much.
FIRST_BUDGET, GROWTH = 256, 4


class Engine:
    """All that is known of one model, and all that has been compiled for it."""

    def __init__(self, model: LanguageModel, pad_id: int | None) -> None:
        self.model, self.planner = model, Planner(model, pad_id, with_masks=False)
        self.planner.positions = model.length or model.fixed_length
        self.vocabulary = Vocabulary.of(model, self.planner.plan.root, pad_id)
        self.compiler, self.reruns, self._has_warned_of_softmax = Compiler(model), 0, False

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

    def decoder(self, options: Options) -> Decoder:
        return Decoder(self.model, self.planner.step, self.vocabulary, options)

    def first_budget(self, options: Options, limit: int) -> int:
        return min(limit, FIRST_BUDGET) if self._may_end_early(options) else limit

    def capacity_for(self, given: CallInputs, budget: int, size: int | None = None) -> int:
        """The size of a cache for `budget` more tokens. It is too small if no cache is right."""
        size = size or rounded_up(given.prompts.longest + budget - 1)  # the last is never read
        self.planner.explore(size)
        self._fitted(given, budget)
        return self.model.fixed_length or self.planner.clip(size)

    def why_rows_fail(self) -> str:
        """What can give a row NaN, apart from the model's own logits. It may be empty."""
        inputs, outputs = self.vocabulary.inputs, self.vocabulary.outputs
        if risks := self.planner.step.risks:
            fix = "If the model generates its padding id, put that in `suppress_ids`."
            return f"{why_padding_fails(risks)} {fix}"
        return (outputs > inputs) * (
            f"The model can write {outputs:,} ids, but its embedding has only {inputs:,} rows. "
            "Put the other ids in `suppress_ids`."
        )

    def from_python(self, options: Options, given: CallInputs) -> Texts:
        limit, before = int(given.limit), given.prompts.longest - 1
        budget, is_done = self.first_budget(options, limit), False
        while not is_done:
            if (capacity := self.capacity_for(given, budget)) < before + budget:
                fix = "Keep the prompt and `max_new_tokens` within that."
                return self._rerun(options, given, f"{self.planner.why_unsteady} {fix}")
            decoder, budget = self.decoder(options), min(limit, capacity - before)
            attempt = given._replace(budget=ops.convert_to_tensor(budget, "int32"))
            if self.compiler.uses_xla:
                compiled = CompiledDecoder(self.compiler, decoder, capacity)
                cache = compiled.prefill(given.others, compiled.padded(given).prompts)
                texts, is_done = compiled.decode(compiled.padded(attempt), cache)
            else:
                key = decoder.derived.plan, options
                texts, is_done = self._in_a_graph(key, decoder.with_cache)(attempt)
            budget = min(limit, GROWTH * budget)
        return self.checked(texts.of_width(limit, options.filler), options, given)

    def checked(self, texts: Texts, options: Options, given: CallInputs) -> Texts:
        """The texts from a cache, unless a row has failed for a cause that is known."""
        if not (np.isnan(to_numpy(texts.scores)).any() and (cause := self.why_rows_fail())):
            return texts
        if self.planner.step.risks:
            return self._rerun(options, given, cause)
        raise ValueError(f"A text has failed. {cause}")

    def in_a_trace(self, options: Options, given: CallInputs) -> Texts:
        width, for_xla = given.prompts.tokens.shape[1], is_for_xla()
        limit = given.limit if isinstance(given.limit, int) else None
        is_known = width is not None and limit is not None
        farthest = (FARTHEST_TRIAL if width is None else width) + (limit or FARTHEST_TRIAL) - 1
        self.planner.explore(farthest if for_xla else min(farthest, 2 * FARTHEST_TRIAL))
        given, decoder = self._fitted(given, given.limit), self.decoder(options)
        trusted = self.planner.trusted_length
        trusted = None if is_known and farthest <= (trusted or 0) else trusted
        if trusted and is_known and for_xla:
            raise ValueError(
                f"{self.planner.why_unsteady} Compiled code has one length, so keep the prompt and "
                "`max_new_tokens` within that, or call the generator from Python."
            )
        run = functools.partial(self._run, is_static=for_xla or is_known)
        if for_xla or (limit and limit <= FIRST_BUDGET) or not self._may_end_early(options):
            texts, _ = run(decoder.with_cache, given, trusted=trusted)
        else:
            texts = self._attempts_in_a_graph(decoder, given, trusted)
        if for_xla or not (trusted or decoder.derived.risks):
            return texts
        has_failed = ops.isnan(texts.scores) & repeat_rows(
            given.prompts.usable, options.num_results
        )
        rerun = lambda: (*run(decoder.without_cache, given),)  # noqa: E731
        return Texts(*ops.cond(ops.any(has_failed), rerun, lambda: (*texts,)))

    def _fitted(self, given: CallInputs, new_tokens: Any) -> CallInputs:
        """Refuses a text that would outgrow the model's positions."""
        if (most := self.planner.positions) is None:
            return given
        message = (
            f"The model has {most:,} positions, too few for the prompt and `max_new_tokens` "
            f"more: together they may be {most + 1:,}, as the last token is never read. "
        )
        message += " ".join([*self.model.remarks, self.planner.error])
        fits = given.prompts.lengths + new_tokens - 1 <= most
        return given._replace(prompts=given.prompts.requiring(fits, message))

    def _rerun(self, options: Options, given: CallInputs, cause: str) -> Texts:
        if not self.reruns:
            slow = "The whole model is run for every token, so the text is right but slow to make."
            warnings.warn(f"{cause} {slow}", stacklevel=6)
        self.reruns += 1
        uncached = self._in_a_graph(options, self.decoder(options).without_cache)
        texts: Texts = uncached(self._fitted(given._replace(budget=given.limit), given.limit))
        return texts

    def _in_a_graph(self, key: Any, function: Callable[[CallInputs, Sizes], Any]) -> Any:
        run = functools.partial(self._run, function)
        return self.compiler.in_a_graph((key, self.planner.positions), run, input_specs(self.model))

    def _attempts_in_a_graph(self, decoder: Decoder, given: CallInputs, trusted: Any) -> Texts:
        def attempt(carry: tuple[Tensor, Texts, Tensor]) -> tuple[Tensor, Texts, Tensor]:
            own = given._replace(budget=ops.minimum(carry[0], given.limit))
            return GROWTH * own.budget, *self._run(decoder.with_cache, own, trusted=trusted)

        rows = (ops.shape(given.prompts.lengths)[0] * decoder.options.num_results,)
        budget, is_done = ops.convert_to_tensor(FIRST_BUDGET, "int32"), ops.zeros((), "bool")
        start = budget, Texts.empty(rows, given.limit, 0), is_done
        texts: Texts = while_loop(lambda carry: ops.logical_not(carry[2]), attempt, start)[1]
        return texts

    def _may_end_early(self, options: Options) -> bool:
        return bool(options.ends or options.stop_sequences) and not self.model.fixed_length

    def _run(
        self,
        function: Callable[[CallInputs, Sizes], Any],
        given: CallInputs,
        is_static: bool = False,
        trusted: int | None = None,
    ) -> Any:
        """Sizes a traced call. A row that goes past the `trusted` length fails."""
        tokens, lengths, usable = given.prompts
        longest = ops.shape(tokens)[1] if is_static else ops.max(lengths, initial=1)
        capacity = self.model.fixed_length or longest + given.budget - 1
        if most := trusted or self.planner.positions:
            capacity, longest = smaller(capacity, most), smaller(longest, most)
            lengths, usable = ops.minimum(lengths, most), usable & (lengths <= most)
        given = given._replace(prompts=Prompts(tokens[:, :longest], lengths, usable))
        with compiling.unchanging(self.model.layer):
            return function(given, Sizes(capacity, given.limit, is_static, bool(trusted)))


def input_specs(model: LanguageModel) -> Nest:
    spec = keras.KerasTensor
    others = [spec((None, *x.shape[1:]), x.dtype) for x in model.other_specs]
    prompts = Prompts(spec((None, None), "int32"), spec((None,), "int32"), spec((None,), "bool"))
    numbers = {name: spec((), x.dtype) for name, x in NUMBERS.items()}
    count = spec((), "int32")
    return CallInputs(others, prompts, count, count, count, numbers)
