"""The two ways to generate from a model: by its derived step, checked, and by running it again."""

import math
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_attention._backend import compiling
from keras_attention._backend.portable import pick, places
from keras_attention._backend.tensors import Nest, Tensor, to_numpy, widen
from keras_attention._generation.options import Options
from keras_attention._generation.prompts import Prompts
from keras_attention._generation.step.model import Model
from keras_attention._generation.step.proof import Proof
from keras_attention._generation.step.roles import put
from keras_attention._generation.step.sites import tapping_every_call
from keras_attention._generation.step.trial import Findings
from keras_attention._search.beam import follow_beams
from keras_attention._search.common import SearchResult, Stopping, blank_failures, loop, of_tokens
from keras_attention._search.greedy import follow_one


class CallInputs(NamedTuple):
    """One call's tensors."""

    others: list[Tensor]  # the model's inputs but the tokens
    prompts: Prompts
    limit: Tensor
    budget: Tensor  # how many of those tokens this attempt has room for
    seed: Tensor


class Sizes(NamedTuple):
    """One call's sizes. Under XLA they are known, and may be larger than it needs."""

    capacity: Tensor  # positions
    new_tokens: Tensor
    is_static: bool = True  # then no size may depend on a tensor's values


class Attempt(NamedTuple):
    result: SearchResult
    is_confirmed: Tensor  # (batch,): whether a whole pass over the text gives the same score
    is_done: Tensor  # whether the search came to its end within the budget

    @classmethod
    def empty(cls, batch: Tensor, width: Tensor) -> "Attempt":
        ids, lengths = ops.zeros((batch, width), "int32"), ops.zeros((batch,), "int32")
        result = SearchResult(ids, lengths, ops.zeros((batch,), "float32"))
        return cls(result, ops.ones((batch,), "bool"), ops.zeros((), "bool"))

    def result_of_width(self, width: int, ends: tuple[int, ...]) -> SearchResult:
        ids = self.result.ids[:, :width]
        if missing := width - ids.shape[1]:
            ids = ops.pad(ids, ((0, 0), (0, missing)), constant_values=ends[0])
        return self.result._replace(ids=ids)


class Passes(NamedTuple):
    model: Model
    findings: Findings
    options: Options

    @property
    def vocabulary(self) -> int:
        return self.findings.input_ids or self.findings.output_ids

    @property
    def filler(self) -> int:
        """For positions that are still to come. Not padding, of which a model may take note."""
        return int(self.options.pad_id != 1 and self.vocabulary > 1)

    def logits(self, result: Nest) -> Tensor:
        output = widen(self.model.logits_of(result))
        return ops.log(output) if self.findings.gives_probabilities else output

    def whole(self, others: list[Any], tokens: Tensor) -> Tensor:
        with tapping_every_call():
            return self.logits(self.model(others, tokens))

    def with_cache(self, given: CallInputs, sizes: Sizes) -> Attempt:
        """By the derived step, and then checked."""
        plan, prompts = self.findings.plan, given.prompts
        tokens = prompts.tokens
        if plan.needs_whole_length or self.findings.fixed_length:
            tokens = prompts.resized(sizes.capacity, self.filler)
        caches = plan.prefill(
            lambda: self.model(given.others, tokens), prompts.lengths - 1, sizes.capacity
        )

        def next_logits(
            ids: Tensor, _: Tensor, position: Tensor, states: Nest, constants: Nest
        ) -> Any:
            others, rows = constants
            now = {n: x._replace(state=states[n], rows=rows[n]) for n, x in caches.items()}
            column = ops.expand_dims(ids, 1)
            result, states = plan.step(lambda: self.model(others, column), now, position)
            return self.logits(result)[:, 0], states

        states, rows = ({n: x[i] for n, x in caches.items()} for i in range(2))
        result, is_done = self._search(next_logits, states, (given.others, rows), given, sizes)
        return Attempt(result, self._is_confirmed(result, is_done, given, sizes), is_done)

    def without_cache(self, given: CallInputs, sizes: Sizes, *, alone: bool) -> SearchResult:
        """The whole model for every token: on each row `alone`, or on rows that are filled up."""
        length = self.model.length or self.findings.fixed_length
        padding = (
            self.options.pad_id if self.options.pad_id in range(self.vocabulary) else self.filler
        )

        def filled(_: Tensor, tokens: Tensor, position: Tensor, state: Nest, others: Nest) -> Any:
            position = ops.expand_dims(position, 1)
            at = places(length or sizes.capacity)
            tokens = ops.where(at <= position, pick(tokens, ops.minimum(at, position)), padding)
            return pick(self.whole(others, tokens), position, 1)[:, 0], state

        def row_by_row(
            ids: Tensor, tokens: Tensor, position: Tensor, state: Nest, others: Nest
        ) -> Any:
            def one_row(carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
                i, found = carry
                row = ops.reshape(i, (1,))
                own = [ops.take(x, row, axis=0) for x in others]
                logits = self.whole(own, ops.take(tokens, row, axis=0)[:, : position[i] + 1])[:, -1]
                is_own = ops.equal(ops.transpose(places(batch)), i)
                return i + 1, ops.where(is_own, ops.cast(logits, "float32"), found)

            batch = ops.shape(ids)[0]
            start = ops.zeros((), "int32"), ops.zeros((batch, self.findings.output_ids), "float32")
            return loop(lambda carry: carry[0] < batch, one_row, start)[1], state

        return self._search(
            row_by_row if alone and not length else filled, None, given.others, given, sizes
        )[0]

    def faulty_layer(self, given: CallInputs, result: SearchResult, row: int) -> Any:
        """The layer whose steps differ from the whole pass, in a row that failed its check."""
        found, start = self.findings, int(given.prompts.lengths[row]) - 1
        end = start + max(int(result.lengths[row]), 1)
        text = given.prompts.followed_by(
            result.ids, result.lengths, found.fixed_length or end, self.filler
        )
        tokens, others = to_numpy(text)[row : row + 1], [x[row : row + 1] for x in given.others]
        # A fault shows late, or at once, or where the model has generated padding.
        padding = start + np.flatnonzero(tokens[0, start:end] == self.options.pad_id)[:1]
        with compiling.unchanging(self.model.layer), tapping_every_call():
            proof = Proof(self.model, found.plan, others, tokens, found.tolerance)
            for read in (end - 1, start, *padding):
                if faults := proof.faults(np.array([read])):
                    return next(iter(faults)).layer
        return self.model.layer

    def _search(
        self, next_logits: Any, state: Nest, constants: Nest, given: CallInputs, sizes: Sizes
    ) -> tuple[SearchResult, Tensor]:
        options, last = self.options, given.prompts.lengths - 1
        stop = Stopping(options.ends, given.limit, sizes.new_tokens, given.budget)

        def step(ids: Tensor, state: Nest, constants: Nest) -> tuple[Tensor, Nest]:
            tokens, before, inner = state
            position = ops.minimum(before + 1, sizes.capacity - 1)
            tokens = put(tokens, ops.expand_dims(ids, 1), 1, position)
            logits, inner = next_logits(ids, tokens, position, inner, constants)
            return logits, (tokens, position, inner)

        def rules(scores: Tensor, state: Nest, made: Tensor) -> Tensor:
            tokens, position, _ = state
            return options.sampling(
                options.rules(scores, tokens, position, made, stop), given.seed, made
            )

        state = given.prompts.resized(sizes.capacity, self.filler), last - 1, state
        start = pick(given.prompts.tokens, ops.expand_dims(last, 1))[:, 0]
        if options.beams.size == 1:
            result, is_done = follow_one(step, state, start, stop, constants, rules)
        else:
            best, is_done = follow_beams(step, state, start, stop, constants, options.beams, rules)
            result = SearchResult(*(x[:, 0] for x in best))
        scores = ops.where(given.prompts.usable, result.scores, math.nan)
        return blank_failures(result._replace(scores=scores), stop), is_done

    def _is_confirmed(
        self, result: SearchResult, is_done: Tensor, given: CallInputs, sizes: Sizes
    ) -> Tensor:
        """No trial can show all that a model does, but this sees the very tokens and weights."""
        prompts, length = given.prompts, sizes.capacity
        beams, rules = self.options.beams, self.options.rules
        if not sizes.is_static and not self.findings.fixed_length:
            length = ops.maximum(ops.max(prompts.lengths + result.lengths, initial=0) - 1, 1)
        text = prompts.followed_by(result.ids, result.lengths, length + 1, self.filler)
        fed, made = text[:, :-1], text[:, 1:]
        log_probs = ops.log_softmax(self.whole(given.others, fed), axis=-1)
        gains = of_tokens(
            ops.cast(log_probs, "float32"), ops.minimum(made, self.findings.output_ids - 1)
        )
        if beams.size > 1 and rules.repetition_penalty != 1:
            earlier = places(length) <= ops.transpose(places(length))
            same = ops.equal(ops.expand_dims(made, 2), ops.expand_dims(fed, 1))
            gains = rules.penalize(gains, ops.any(ops.logical_and(same, earlier), axis=2))
        count = places(length) - ops.expand_dims(prompts.lengths - 1, 1)
        is_new = ops.logical_and(count >= 0, count < ops.expand_dims(result.lengths, 1))
        expected = ops.sum(ops.where(is_new, gains, 0.0), axis=1)
        found = result.scores * (beams.divisor(result.lengths) if beams.size > 1 else 1)
        slack = 2 * self.findings.tolerance * ops.sqrt(ops.cast(result.lengths, "float32"))
        agrees = ops.abs(found - expected) <= slack + 1e-5 * ops.abs(expected)
        is_excused = ops.logical_not(prompts.usable)
        if beams.size > 1:  # where the budget may have run out before any text was finished
            is_excused = ops.logical_or(is_excused, ops.logical_not(is_done))
        return ops.logical_or(agrees, is_excused)
