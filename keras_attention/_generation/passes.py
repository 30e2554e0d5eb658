"""The two ways to generate from a model: by its derived step, and by running it again."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_attention._backend import compiling
from keras_attention._backend.portable import pick, places
from keras_attention._backend.tensors import Nest, Tensor, to_numpy, widen
from keras_attention._generation.language_model import LanguageModel
from keras_attention._generation.options import Options
from keras_attention._generation.prompts import Prompts
from keras_attention._generation.searching import CallInputs, NextLogits, Search, Sizes
from keras_attention._generation.step.derived import Cache, DerivedStep
from keras_attention._generation.step.proof import Cuts, Proof
from keras_attention._generation.step.sites import tapping_every_call
from keras_attention._generation.step.trial import Findings
from keras_attention._search.common import Texts, loop, of_tokens, repeat_rows


class Vocabulary(NamedTuple):
    """What the trial has shown of a model's tokens."""

    inputs: int
    outputs: int
    filler: int  # for positions that are still to come. Not padding, of which a model may take note
    gives_probabilities: bool
    gives_log_probabilities: bool

    @classmethod
    def of(cls, model: LanguageModel, findings: Findings, pad_id: int | None) -> "Vocabulary":
        def are_probabilities(x: np.ndarray) -> bool:
            sum_to_one = np.allclose(x.sum(-1), 1, atol=min(10 * findings.tolerance, 0.1))
            return bool((x >= 0).all() and sum_to_one and not model.is_backbone)

        output = findings.output
        outputs = model.layer.token_embedding.input_dim if model.is_backbone else output.shape[-1]
        inputs = (model.id_counts or {}).get(model.target, outputs)
        return cls(
            inputs,
            outputs,
            int(pad_id != 1 and inputs > 1),
            are_probabilities(output),
            are_probabilities(np.exp(np.minimum(output, 1))),
        )


class Attempt(NamedTuple):
    texts: Texts
    is_confirmed: Tensor  # for each text, whether a whole pass over it gives the same score
    is_done: Tensor  # whether the search came to its end within the budget


class Passes(NamedTuple):
    model: LanguageModel
    findings: Findings
    vocabulary: Vocabulary
    options: Options

    @property
    def derived(self) -> DerivedStep:
        return DerivedStep(self.model, self.findings.plan)

    def search(self, given: CallInputs, sizes: Sizes, next_logits: NextLogits) -> Search:
        options = self.options._replace(**given.numbers)
        return Search(
            options, given, sizes, next_logits, self.vocabulary.inputs, self.vocabulary.filler
        )

    def logits(self, result: Nest, at: Tensor = None) -> Tensor:
        """From the model's result: at every position, or `at` some, (batch, positions)."""
        (output,) = self.model.chosen(result)
        output = widen(self.model.logits_of(output if at is None else pick(output, at, 1)))
        return ops.log(output) if self.vocabulary.gives_probabilities else output

    def whole(self, others: list[Any], tokens: Tensor, at: Tensor = None) -> Tensor:
        with tapping_every_call():
            return self.logits(self.model(others, [tokens]), at)

    def stepping(self, shared: Nest) -> NextLogits:
        """For a search whose state and constants are a cache's `states` and `rows`."""

        def next_logits(ids: Tensor, _: Tensor, position: Tensor, states: Nest, rows: Nest) -> Any:
            cache = Cache(position, states, rows, shared)
            result, cache = self.derived.step([ops.expand_dims(ids, 1)], cache)
            return self.logits(result)[:, 0], cache.states

        return next_logits

    def prefill(self, others: list[Any], prompts: Prompts, capacity: Tensor) -> Cache:
        """A cache that has all but the last token of each prompt."""
        tokens = prompts.tokens
        if self.findings.plan.needs_whole_length or self.findings.fixed_length:
            tokens = prompts.resized(capacity, self.vocabulary.filler)
        return self.derived.prefill(others, [tokens], prompts.lengths - 1, capacity)

    def with_cache(self, given: CallInputs, sizes: Sizes) -> Attempt:
        """By the derived step, and then checked."""
        cache = self.prefill(given.others, given.prompts, sizes.capacity)
        search = self.search(given, sizes, self.stepping(cache.shared))
        texts, is_done = search.run(cache.states, cache.rows)
        return Attempt(texts, self._is_confirmed(texts, is_done, given, sizes), is_done)

    def without_cache(self, given: CallInputs, sizes: Sizes, *, alone: bool) -> Texts:
        """The whole model for every token: on each row `alone`, or on rows that are filled up."""
        length, pad_id = self.model.length or self.findings.fixed_length, self.options.pad_id
        padding = pad_id if pad_id in range(self.vocabulary.inputs) else self.vocabulary.filler

        def filled(_: Tensor, tokens: Tensor, position: Tensor, state: Nest, others: Nest) -> Any:
            position = ops.expand_dims(position, 1)
            at = places(length or sizes.capacity)
            tokens = ops.where(at <= position, pick(tokens, ops.minimum(at, position)), padding)
            return self.whole(others, tokens, position)[:, 0], state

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
            start = ops.zeros((), "int32"), ops.zeros((batch, self.vocabulary.outputs), "float32")
            return loop(lambda carry: carry[0] < batch, one_row, start)[1], state

        search = self.search(given, sizes, row_by_row if alone and not length else filled)
        return search.run(None, given.others)[0]

    def faulty_layer(self, given: CallInputs, texts: Texts, row: int) -> Any:
        """The layer whose steps differ from the whole pass, in a text that failed its check."""
        found = self.findings
        others, prompts = repeat_rows((given.others, given.prompts), self.options.num_results)
        start = int(prompts.lengths[row]) - 1
        end = start + max(int(texts.lengths[row]), 1)
        width = found.fixed_length or end
        text = prompts.followed_by(texts.ids, texts.lengths, width, self.vocabulary.filler)
        tokens, others = to_numpy(text)[row : row + 1], [x[row : row + 1] for x in others]
        # A fault shows late, or at once, or where the model has generated padding.
        padding = start + np.flatnonzero(tokens[0, start:end] == self.options.pad_id)[:1]
        with compiling.unchanging(self.model.layer), tapping_every_call():
            proof = Proof(self.model, found.plan, others, tokens, found.tolerance)
            for read in (end - 1, start, *padding):
                if faults := proof.faults(Cuts(np.array([read]), [1] * min(2, width - read))):
                    return next(iter(faults)).layer
        return self.model.layer

    def _is_confirmed(
        self, texts: Texts, is_done: Tensor, given: CallInputs, sizes: Sizes
    ) -> Tensor:
        """No trial can show all that a model does, but this sees the very tokens and weights."""
        count, length = self.options.num_results, sizes.capacity
        others, prompts = repeat_rows((given.others, given.prompts), count)
        if not sizes.is_static and not self.findings.fixed_length:
            length = ops.maximum(ops.max(prompts.lengths + texts.lengths, initial=0) - 1, 1)
        text = prompts.followed_by(texts.ids, texts.lengths, length + 1, self.vocabulary.filler)
        log_probs = ops.cast(ops.log_softmax(self.whole(others, text[:, :-1]), axis=-1), "float32")
        gains = of_tokens(log_probs, ops.minimum(text[:, 1:], self.vocabulary.outputs - 1))
        made = places(length) - ops.expand_dims(prompts.lengths - 1, 1)
        is_new = ops.logical_and(made >= 0, made < ops.expand_dims(texts.lengths, 1))
        expected = ops.sum(ops.where(is_new, gains, 0.0), axis=1)
        slack = 2 * self.findings.tolerance * ops.sqrt(ops.cast(texts.lengths, "float32"))
        difference = ops.abs(ops.sum(texts.token_scores, axis=1) - expected)
        agrees = ops.logical_and(difference <= slack + 1e-5 * ops.abs(expected), texts.lengths > 0)
        is_excused = ops.logical_not(prompts.usable)
        if self.options.beam_size > 1:
            # The budget may have run out before any text was finished, and beams may stay empty.
            is_spare = ops.logical_and(
                places(ops.shape(agrees)[0])[0] % count > 0, texts.lengths < 1
            )
            is_excused = is_excused | ops.logical_not(is_done) | is_spare
        return ops.logical_or(agrees, is_excused)
