"""Generates a token at a time from Python, for a stream and for a call with a `PromptCache`.

Neither checks its text afterwards, so the step is proven first.
"""

import collections
import warnings
from collections.abc import Iterator

import numpy as np
from keras import ops

from keras_attention._backend.tensors import Tensor, to_numpy
from keras_attention._generation.options import Options
from keras_attention._generation.pieces import Pieces, rounded_up
from keras_attention._generation.prompt_cache import Contents, PromptCache
from keras_attention._generation.prompts import Prompts
from keras_attention._generation.runner import GROWTH, Runner
from keras_attention._generation.searching import CallInputs
from keras_attention._generation.step.causes import name_of
from keras_attention._generation.step.derived import Cache
from keras_attention._search.common import Texts, blank_failures
from keras_attention._search.greedy import GreedyState


class Stream:
    """One call. Making it checks the arguments, and `steps` or `texts` then does the work."""

    def __init__(
        self, runner: Runner, options: Options, given: CallInputs, prompt_cache: PromptCache | None
    ) -> None:
        self.runner, self.options, self.given, self.prompt_cache = (
            runner,
            options,
            given,
            prompt_cache,
        )
        self.limit, self.longest = int(given.limit), int(to_numpy(given.prompts.lengths).max())
        if prompt_cache is None:
            self._make_room(runner.first_budget(options, self.limit))
        elif self.longest + self.limit - 1 <= prompt_cache.max_length:
            self._make_room(self.limit, prompt_cache.max_length)
        else:
            raise ValueError(
                f"The `PromptCache` has room for {prompt_cache.max_length:,} tokens, too few for a "
                f"prompt of {self.longest:,} and {self.limit:,} more. Give it a larger "
                "`max_length`, drop the oldest turns, or lower `max_new_tokens`."
            )

    @property
    def is_steady(self) -> bool:
        """Whether a cache can give the whole text, as far as the model has been tried."""
        return self.longest + self.limit - 1 <= (self.runner.limits.steady or np.inf)

    def check_steady(self) -> None:
        if not self.is_steady:
            raise ValueError(
                f"{self.runner.limits.why_unsteady()}, and a stream cannot take tokens back. Keep "
                "the prompt and `max_new_tokens` within that, or call the generator itself."
            )

    def steps(self) -> Iterator[GreedyState]:
        """The search after each token."""
        cache = self._read(self.given.prompts)
        now = self.pieces.begin(self.given, cache)
        for made in range(self.limit):
            if self.longest + made > self.pieces.size:
                cache, now = self._in_a_larger_cache(now, made)
            self._take_contents()
            cache, now = self.pieces.extend(self.given, cache, now)
            self._keep(cache, now.state.tokens)
            running = to_numpy(now.running)
            self._warn_of_padding(now, running)
            yield now
            if not running.any():
                return

    def ids(self) -> Iterator[Tensor]:
        for now in self.steps():
            if np.isnan(to_numpy(now.texts.scores)).any():
                raise FloatingPointError("The model's logits are NaN, so the stream cannot go on.")
            yield now.last_ids

    def texts(self) -> Texts:
        if self.options.beam_size == self.options.num_results == 1:
            (last,) = collections.deque(self.steps(), maxlen=1)
            texts = blank_failures(last.texts, self.options.stopping(None, None, None))
        else:  # several texts grow from one prompt, so the cache keeps the prompt alone
            texts, _ = self.pieces.decode(self.given, self._read(self.given.prompts))
        return texts.of_width(self.limit, self.options.filler)

    def _make_room(self, budget: int, size: int | None = None) -> None:
        runner, limits = self.runner, self.runner.limits
        size = size or rounded_up(self.longest + budget - 1)
        limits.prove(size, self.options.ends)
        runner.fitted(self.given, budget)
        size = limits.findings.fixed_length or limits.clip(size)
        self.pieces = Pieces(runner.compiler, runner.passes(self.options), size)
        self.given = runner.padded(self.given, size)

    def _in_a_larger_cache(self, now: GreedyState, made: int) -> tuple[Cache, GreedyState]:
        self._make_room(min(self.limit, GROWTH * made))
        self.check_steady()
        old, size, vocabulary = self.given.prompts, self.pieces.size, self.runner.vocabulary
        new, counts = ops.clip(now.texts.ids, 0, vocabulary.inputs - 1), 0 * old.lengths + made
        tokens = old.followed_by(new, counts, size, vocabulary.filler)
        texts = now.texts.of_width(size, self.options.filler)
        now = now._replace(state=now.state._replace(tokens=tokens), texts=texts)
        return self._read(Prompts(tokens, old.lengths + made, old.usable)), now

    def _read(self, prompts: Prompts) -> Cache:
        """A cache that has all but the last token of each prompt."""
        cache = None if self.prompt_cache is None else self._resume(self.prompt_cache, prompts)
        cache = cache or self.pieces.prefill(self.given.others, prompts)
        self._keep(cache, prompts.tokens)
        return cache

    def _resume(self, prompt_cache: PromptCache, prompts: Prompts) -> Cache | None:
        """From the beginning that the last call shares, or from nothing, a chunk at a time.

        None for rows of different lengths that cannot be wound back. Those need a prefill.
        """
        pieces, others = self.pieces, self.given.others
        tokens, goal = to_numpy(prompts.tokens), to_numpy(prompts.lengths) - 1
        plan, nothing = pieces.passes.findings.plan, np.zeros_like(goal)

        def can_go_on(done: np.ndarray, position: np.ndarray) -> bool:
            in_step = np.array_equal(done, position) and len({*(goal - done)}) == 1
            return in_step or plan.rewinds(len(goal), pieces.size)

        self.source = pieces.source(others, len(goal))
        prompt_cache._user, prompt_cache.reused = self, 0
        if (old := self._take_contents()) and old.source.equals(self.source):
            position = to_numpy(old.cache.position)
            shared = np.logical_and.accumulate(to_numpy(old.tokens) == tokens, axis=1).sum(axis=1)
            if can_go_on(done := np.min([shared, position, goal], axis=0), position):
                prompt_cache.reused = int(done.min())
                return pieces.feed(old.cache, tokens, done, goal)
        if can_go_on(nothing, nothing):
            return pieces.feed(pieces.empty(others, len(goal)), tokens, nothing, goal)
        return None

    def _take_contents(self) -> Contents | None:
        """A cache is changed in place. If that is interrupted, the `PromptCache` is left empty."""
        if self.prompt_cache is None:
            return None
        if self.prompt_cache._user is not self:
            raise RuntimeError(
                "This stream cannot go on, as a later call has used its `PromptCache`. Give each "
                "conversation a `PromptCache` of its own."
            )
        contents, self.prompt_cache._contents = self.prompt_cache._contents, None
        return contents

    def _keep(self, cache: Cache, tokens: Tensor) -> None:
        if self.prompt_cache is not None:
            self.prompt_cache._contents = Contents(self.source, cache, tokens)

    def _warn_of_padding(self, now: GreedyState, running: np.ndarray) -> None:
        limits = self.runner.limits
        if limits.inexact_layer and (to_numpy(now.last_ids)[running] == limits.padding).any():
            warnings.warn(
                f"The model has generated its padding id, at which {name_of(limits.inexact_layer)} "
                "gives other numbers from a cache, so the text may differ from a plain call's. "
                f"Give `Generator` `suppress_ids=[{limits.padding}]`.",
                stacklevel=4,
            )
