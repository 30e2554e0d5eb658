"""One call's search: it joins the prompts, the options and a way to get the next logits."""

import math
from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from keras_attention._arguments.failures import nan_unless
from keras_attention._backend.portable import pick, places
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._core.masks import all_of
from keras_attention._generation.language_model import Vocabulary
from keras_attention._generation.options import Options
from keras_attention._generation.prompts import Prompts
from keras_attention._search.beam import follow_beams
from keras_attention._search.common import Rules, Stopping, Texts, blank_failures, repeat_rows
from keras_attention._search.greedy import GreedySearch
from keras_attention._stepping.roles import put
from keras_attention._stepping.step import failed_unless

# `next_logits(ids, tokens, position, state, constants) -> (logits, state, is_sound)`. `ids` are
# the last tokens, and stand at `position` in `tokens`. `is_sound` is None if no row can fail.
NextLogits = Callable[[Tensor, Tensor, Tensor, Nest, Nest], tuple[Tensor, Nest, Tensor | None]]


class CallInputs(NamedTuple):
    """One call's tensors."""

    others: list[Tensor]  # the model's inputs but the tokens
    prompts: Prompts
    limit: Tensor
    budget: Tensor  # how many of those tokens this attempt has room for
    seed: Tensor
    numbers: dict[str, Tensor]  # options that take the place of those in `Options`


class Sizes(NamedTuple):
    """One call's sizes. Under XLA they are known, and may be larger than it needs."""

    capacity: Tensor  # positions
    new_tokens: Tensor
    is_static: bool = True  # then no size may depend on a tensor's values
    may_be_short: bool = False  # whether a text may outgrow the `capacity`, and must then fail


class DecodeState(NamedTuple):
    """The state of a search."""

    tokens: Tensor  # (rows, capacity): the prompt and the text
    position: Tensor  # (rows,): of the token that the model reads next
    inner: Nest


class Search(NamedTuple):
    options: Options
    given: CallInputs
    sizes: Sizes
    next_logits: NextLogits
    vocabulary: Vocabulary

    @property
    def stop(self) -> Stopping:
        return self.options.stopping(self.given.limit, self.sizes.new_tokens, self.given.budget)

    @property
    def rules(self) -> Rules:
        def rank(scores: Tensor, now: DecodeState, made: Tensor) -> Tensor:
            scores = self.options.rules(scores, now.tokens, now.position - 1, made, self.stop)
            if self.options.beam_size > 1:
                return scores
            return self.options.sampling(scores, self.given.seed, made)

        return Rules(self.options.logits_fn, rank)

    def step(self, ids: Tensor, now: DecodeState, constants: Nest) -> tuple[Tensor, DecodeState]:
        vocabulary, capacity = self.vocabulary, self.sizes.capacity
        # A row that has ended goes on reading its filler, which may be no token at all.
        valid = ops.clip(ids, 0, vocabulary.inputs - 1)
        position = ops.clip(now.position, 0, capacity - 1)
        tokens = put(now.tokens, ops.expand_dims(valid, 1), 1, ops.expand_dims(position, 1))
        logits, inner, is_sound = self.next_logits(valid, tokens, position, now.inner, constants)
        is_sound = all_of(
            None if is_sound is None else is_sound & (now.position >= 0),
            ids < vocabulary.inputs if vocabulary.outputs > vocabulary.inputs else None,
            now.position < capacity if self.sizes.may_be_short else None,
        )
        logits = logits if is_sound is None else nan_unless(is_sound, logits)
        return logits, DecodeState(tokens, failed_unless(is_sound, position + 1), inner)

    def greedy(self, constants: Nest) -> GreedySearch:
        return GreedySearch(self.step, self.stop, constants, self.rules)

    def start(self, position: Tensor, inner: Nest) -> tuple[DecodeState, Tensor]:
        """The state before the last token of each prompt, and that token."""
        prompts = self.given.prompts
        tokens = prompts.resized(self.sizes.capacity, self.vocabulary.filler)
        last = pick(prompts.tokens, ops.expand_dims(prompts.lengths - 1, 1))[:, 0]
        return DecodeState(tokens, position, inner), last

    def run(self, position: Tensor, inner: Nest, constants: Nest) -> tuple[Texts, Tensor]:
        """`num_results` texts for each row, one after the other, and whether the search is done."""
        options, count, start = self.options, self.options.num_results, self.start(position, inner)
        if options.beam_size == 1:
            texts, is_done = self.greedy(repeat_rows(constants, count)).run(
                *repeat_rows(start, count)
            )
        else:
            beams, is_done = follow_beams(
                self.step, *start, self.stop, constants, options.beams, self.rules
            )
            rows = ops.shape(beams.ids)[0] * count
            texts = Texts(*(ops.reshape(x[:, :count], (rows, *ops.shape(x)[2:])) for x in beams))
            if options.logits_fn is not None:
                texts = self._scored_without_logits_fn(texts)
        scores = ops.where(repeat_rows(self.given.prompts.usable, count), texts.scores, math.nan)
        return blank_failures(texts._replace(scores=scores), self.stop), is_done

    def _scored_without_logits_fn(self, texts: Texts) -> Texts:
        """Beams are ranked with it. Their scores count only the repetition and length penalties."""
        prompts, size = (
            repeat_rows(self.given.prompts, self.options.num_results),
            self.sizes.capacity,
        )
        tokens = ops.expand_dims(
            prompts.followed_by(texts.ids, texts.lengths, size, self.vocabulary.filler), 1
        )
        own_places = ops.expand_dims(prompts.lengths, 1) + places(ops.shape(texts.ids)[1])
        is_earlier = ops.expand_dims(places(size), 1) < ops.expand_dims(own_places, 2)
        repeats = ops.any(ops.equal(ops.expand_dims(texts.ids, 2), tokens) & is_earlier, axis=2)
        total = ops.sum(self.options.rules.penalize(texts.token_scores, repeats), axis=1)
        scores = total / self.options.beams.divisor(texts.lengths)
        return texts._replace(scores=ops.where(ops.isfinite(texts.scores), scores, texts.scores))
