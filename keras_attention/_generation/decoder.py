"""The two ways to get each next token's logits: by the derived step, and by the whole model."""

from typing import Any, NamedTuple

from keras import ops

from keras_attention._backend.few_rows import MAY_COPY, is_worth_copying, products_of_few_rows
from keras_attention._backend.hoisting import hoisting
from keras_attention._backend.portable import pick, places
from keras_attention._backend.tensors import Nest, Tensor, widen
from keras_attention._generation.language_model import LanguageModel, Vocabulary
from keras_attention._generation.options import Options
from keras_attention._generation.prompts import Prompts
from keras_attention._generation.searching import CallInputs, NextLogits, Search, Sizes
from keras_attention._hooks.patching import holding, intercepting
from keras_attention._search.common import Texts, while_loop
from keras_attention._stepping.sites import tapping_every_call
from keras_attention._stepping.step import Cache, DerivedStep

MORE_ROOM = 8  # positions that a growing cache gains at a time


class Decoder(NamedTuple):
    model: LanguageModel
    derived: DerivedStep
    vocabulary: Vocabulary
    options: Options

    def search(self, given: CallInputs, sizes: Sizes, next_logits: NextLogits) -> Search:
        options = self.options._replace(**given.numbers)
        return Search(options, given, sizes, next_logits, self.vocabulary)

    def logits(self, output: Tensor) -> Tensor:
        """From the model's chosen output, at any of its positions."""
        logits = widen(self.model.logits_of(output))
        return ops.log(logits) if self.vocabulary.gives_probabilities else logits

    def stepping(self, shared: Nest) -> NextLogits:
        """For a search whose state and constants are a cache's `states` and `rows`."""

        def next_logits(ids: Tensor, _: Tensor, position: Tensor, states: Nest, rows: Nest) -> Any:
            cache = Cache(position, states, rows, shared)
            result, cache = self.derived.step([ops.expand_dims(ids, 1)], cache)
            with products_of_few_rows(intercepting):  # for a backbone, whose logits are made here
                logits = self.logits(*self.model.chosen(result))[:, 0]
            return logits, cache.states, cache.position >= 0 if self.derived.risks else None

        return next_logits

    def prefill(self, others: list[Any], prompts: Prompts, capacity: Tensor) -> Cache:
        """A cache that has all but the last token of each prompt."""
        tokens = prompts.tokens
        if self.derived.plan.needs_whole_length or self.model.fixed_length:
            tokens = prompts.resized(capacity, self.vocabulary.filler)
        return self.derived.prefill(others, [tokens], prompts.lengths - 1, capacity)

    def decode(self, given: CallInputs, cache: Cache, sizes: Sizes) -> tuple[Texts, Tensor]:
        """The texts that follow a `prefill`, and whether the search came to its end."""
        step, weights = self.stepping(cache.shared), self.model.layer.weights

        def with_room(states: Nest, position: Tensor) -> Nest:
            """Without XLA each step copies the cache, so it starts small and grows."""
            if sizes.is_static:
                return states
            size = (ops.max(position, initial=0) // MORE_ROOM + 1) * MORE_ROOM
            return self.derived.plan.resized(states, ops.minimum(size, sizes.capacity))

        def next_logits(ids: Tensor, text: Tensor, at: Tensor, states: Nest, rows: Nest) -> Any:
            return step(ids, text, at, with_room(states, at), rows)

        search = self.search(given, sizes, next_logits)
        may_copy = is_worth_copying(weights, sizes.new_tokens)
        with hoisting(weights, intercepting), holding(MAY_COPY, may_copy):
            return search.run(cache.position, with_room(cache.states, cache.position), cache.rows)

    def with_cache(self, given: CallInputs, sizes: Sizes) -> tuple[Texts, Tensor]:
        return self.decode(given, self.prefill(given.others, given.prompts, sizes.capacity), sizes)

    def without_cache(self, given: CallInputs, sizes: Sizes) -> Texts:
        """The whole model for every token: on each row alone, or at the length that it takes."""
        length, pad_id = self.model.length or self.model.fixed_length, self.options.pad_id
        padding = pad_id if pad_id in range(self.vocabulary.inputs) else self.vocabulary.filler

        def whole(others: list[Any], tokens: Tensor, position: Tensor) -> Tensor:
            with tapping_every_call():
                (output,) = self.model.chosen(self.model(others, [tokens]))
                return self.logits(pick(output, ops.expand_dims(position, 1), 1))[:, 0]

        def filled(_: Tensor, tokens: Tensor, position: Tensor, state: Nest, others: Nest) -> Any:
            at, last = places(length), ops.expand_dims(position, 1)
            tokens = ops.where(at <= last, pick(tokens, ops.minimum(at, last)), padding)
            return whole(others, tokens, position), state, None

        def alone(ids: Tensor, tokens: Tensor, position: Tensor, state: Nest, others: Nest) -> Any:
            def one_row(carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
                i, found = carry
                row = ops.reshape(i, (1,))
                *own, text, last = (ops.take(x, row, axis=0) for x in (*others, tokens, position))
                logits = whole(own, text[:, : last[0] + 1], last)
                is_own = ops.equal(ops.transpose(places(batch)), i)
                return i + 1, ops.where(is_own, ops.cast(logits, "float32"), found)

            batch = ops.shape(ids)[0]
            start = ops.zeros((), "int32"), ops.zeros((batch, self.vocabulary.outputs), "float32")
            return while_loop(lambda carry: carry[0] < batch, one_row, start)[1], state, None

        search = self.search(given, sizes, filled if length else alone)
        return search.run(given.prompts.lengths - 1, None, given.others)[0]
