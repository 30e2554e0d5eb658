"""The two ways to generate from a model: by its derived step, and by running it again."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_attention._backend import compiling
from keras_attention._backend.few_rows import MAY_COPY, is_worth_copying, products_of_few_rows
from keras_attention._backend.hoisting import hoisting
from keras_attention._backend.portable import pick, places
from keras_attention._backend.tensors import Nest, Tensor, to_numpy, widen
from keras_attention._generation.head import SkippedHead
from keras_attention._generation.language_model import LanguageModel
from keras_attention._generation.options import Options
from keras_attention._generation.prompts import Prompts
from keras_attention._generation.searching import CallInputs, NextLogits, Search, Sizes
from keras_attention._generation.step.derived import Cache, DerivedStep
from keras_attention._generation.step.proof import Cuts, Proof
from keras_attention._generation.step.sites import tapping_every_call
from keras_attention._generation.step.trial import Findings
from keras_attention._hooks.patching import holding, intercepting
from keras_attention._search.common import Texts, of_tokens, repeat_rows, while_loop

# XLA must know how many positions it computes logits for, so the check takes this many at a turn.
CHECKED_AT_ONCE = 32
MORE_ROOM = 8  # positions that a growing cache gains at a time
# For each token. In SmolLM2 in int8, rounding alone moves a token's log-probability by about 0.3.
QUANTIZED_SLACK = 1.0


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

    def logits(self, output: Tensor) -> Tensor:
        """From the model's chosen output, at any of its positions."""
        logits = widen(self.model.logits_of(output))
        return ops.log(logits) if self.vocabulary.gives_probabilities else logits

    def whole(self, others: list[Any], tokens: Tensor, at: Tensor) -> Tensor:
        """The logits at one position of each row, (batch, 1), by a pass that knows no plan."""
        with tapping_every_call():
            (output,) = self.model.chosen(self.model(others, [tokens]))
            return self.logits(pick(output, at, 1))[:, 0]

    def stepping(self, shared: Nest) -> NextLogits:
        """For a search whose state and constants are a cache's `states` and `rows`."""

        def next_logits(ids: Tensor, _: Tensor, position: Tensor, states: Nest, rows: Nest) -> Any:
            cache = Cache(position, states, rows, shared)
            result, cache = self.derived.step([ops.expand_dims(ids, 1)], cache)
            with products_of_few_rows(intercepting):  # for a backbone, whose logits are made here
                return self.logits(*self.model.chosen(result))[:, 0], cache.states

        return next_logits

    def prefill(self, others: list[Any], prompts: Prompts, capacity: Tensor) -> Cache:
        """A cache that has all but the last token of each prompt."""
        tokens = prompts.tokens
        if self.findings.plan.needs_whole_length or self.findings.fixed_length:
            tokens = prompts.resized(capacity, self.vocabulary.filler)
        head = SkippedHead(self.model, self.findings.plan)
        return self.derived.prefill(others, [tokens], prompts.lengths - 1, capacity, head)

    def decode(self, given: CallInputs, cache: Cache, sizes: Sizes) -> tuple[Texts, Tensor]:
        """The texts that follow a `prefill`, and whether the search came to its end."""
        step, weights = self.stepping(cache.shared), self.model.layer.weights

        def with_room(states: Nest, position: Tensor) -> Nest:
            """Without XLA each step copies the cache, so it starts small and grows."""
            if sizes.is_static:
                return states
            size = (ops.max(position, initial=0) // MORE_ROOM + 1) * MORE_ROOM
            return self.findings.plan.resized(states, ops.minimum(size, sizes.capacity))

        def next_logits(ids: Tensor, text: Tensor, at: Tensor, states: Nest, rows: Nest) -> Any:
            return step(ids, text, at, with_room(states, at), rows)

        search = self.search(given, sizes, next_logits)
        may_copy = is_worth_copying(weights, sizes.new_tokens)
        with hoisting(weights, intercepting), holding(MAY_COPY, may_copy):
            return search.run(with_room(cache.states, cache.position), cache.rows)

    def with_cache(self, given: CallInputs, sizes: Sizes) -> Attempt:
        """By the derived step, and then checked."""
        cache = self.prefill(given.others, given.prompts, sizes.capacity)
        return self.checked(*self.decode(given, cache, sizes), given, sizes)

    def without_cache(self, given: CallInputs, sizes: Sizes, *, alone: bool) -> Texts:
        """The whole model for every token: on each row `alone`, or on rows that are filled up."""
        length, pad_id = self.model.length or self.findings.fixed_length, self.options.pad_id
        padding = pad_id if pad_id in range(self.vocabulary.inputs) else self.vocabulary.filler

        def filled(_: Tensor, tokens: Tensor, position: Tensor, state: Nest, others: Nest) -> Any:
            position = ops.expand_dims(position, 1)
            at = places(length or sizes.capacity)
            tokens = ops.where(at <= position, pick(tokens, ops.minimum(at, position)), padding)
            return self.whole(others, tokens, position), state

        def row_by_row(
            ids: Tensor, tokens: Tensor, position: Tensor, state: Nest, others: Nest
        ) -> Any:
            def one_row(carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
                i, found = carry
                row = ops.reshape(i, (1,))
                own = [ops.take(x, row, axis=0) for x in others]
                text = ops.take(tokens, row, axis=0)[:, : position[i] + 1]
                logits = self.whole(own, text, ops.reshape(position[i], (1, 1)))
                is_own = ops.equal(ops.transpose(places(batch)), i)
                return i + 1, ops.where(is_own, ops.cast(logits, "float32"), found)

            batch = ops.shape(ids)[0]
            start = ops.zeros((), "int32"), ops.zeros((batch, self.vocabulary.outputs), "float32")
            return while_loop(lambda carry: carry[0] < batch, one_row, start)[1], state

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

    def checked(self, texts: Texts, is_done: Tensor, given: CallInputs, sizes: Sizes) -> Attempt:
        """No trial can show all that a model does, but this sees the very tokens and weights."""
        count = self.options.num_results
        others, prompts = repeat_rows((given.others, given.prompts), count)
        expected = self._scores_by_a_whole_pass(texts, others, prompts, sizes)
        lengths = ops.cast(texts.lengths, "float32")
        slack = 2 * self.findings.tolerance * ops.sqrt(lengths)
        if self.model.is_quantized:
            slack += QUANTIZED_SLACK * lengths
        difference = ops.abs(ops.sum(texts.token_scores, axis=1) - expected)
        agrees = ops.logical_and(difference <= slack + 1e-5 * ops.abs(expected), texts.lengths > 0)
        is_excused = ops.logical_not(prompts.usable)
        if self.options.beam_size > 1:
            # The budget may have run out before any text was finished, and beams may stay empty.
            is_spare = ops.logical_and(
                places(ops.shape(agrees)[0])[0] % count > 0, texts.lengths < 1
            )
            is_excused = is_excused | ops.logical_not(is_done) | is_spare
        return Attempt(texts, ops.logical_or(agrees, is_excused), is_done)

    def _scores_by_a_whole_pass(
        self, texts: Texts, others: list[Tensor], prompts: Prompts, sizes: Sizes
    ) -> Tensor:
        length, longest = sizes.capacity, ops.max(texts.lengths, initial=0)
        if not sizes.is_static and not self.findings.fixed_length:
            length = ops.maximum(ops.max(prompts.lengths + texts.lengths, initial=0) - 1, 1)
        text = prompts.followed_by(texts.ids, texts.lengths, length + 1, self.vocabulary.filler)
        head = SkippedHead(self.model, self.findings.plan)
        result = self.findings.plan.whole(lambda: self.model(others, [text[:, :-1]]), head)

        def add_some(carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            done, total = carry
            made = done + places(some)
            at = ops.minimum(ops.expand_dims(prompts.lengths - 1, 1) + made, length - 1)
            log_probs = ops.log_softmax(self.logits(head.output_at(result, at)), axis=-1)
            tokens = ops.minimum(pick(text, at + 1), self.vocabulary.outputs - 1)
            gains = of_tokens(ops.cast(log_probs, "float32"), tokens)
            is_new = made < ops.expand_dims(texts.lengths, 1)
            return done + some, total + ops.sum(ops.where(is_new, gains, 0.0), axis=1)

        start = ops.zeros((), "int32"), ops.zeros_like(texts.scores)
        some = sizes.new_tokens if sizes.is_static else longest
        if isinstance(some, int) and some > CHECKED_AT_ONCE:
            some = CHECKED_AT_ONCE
            return while_loop(lambda carry: carry[0] < longest, add_some, start)[1]
        return add_some(start)[1]
