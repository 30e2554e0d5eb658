"""Generates a token at a time from Python. A call with a `PromptCache` is this stream, consumed."""

import collections
from collections.abc import Iterator

import numpy as np
from keras import ops

from keras_attention._backend.tensors import Tensor, to_numpy
from keras_attention._generation.compiled import CompiledDecoder
from keras_attention._generation.engine import GROWTH, Engine
from keras_attention._generation.options import Options
from keras_attention._generation.prompt_cache import Contents, PromptCache
from keras_attention._generation.prompts import Prompts
from keras_attention._generation.searching import CallInputs
from keras_attention._search.common import Texts, blank_failures
from keras_attention._search.greedy import GreedyState
from keras_attention._stepping.step import FAILED, Cache


class Stream:
    """One call. Making it checks the arguments, and `steps` or `texts` then does the work."""

    def __init__(
        self, engine: Engine, options: Options, given: CallInputs, prompt_cache: PromptCache | None
    ) -> None:
        self.engine, self.options, self.given = engine, options, given
        self.prompt_cache = prompt_cache
        self.limit, self.longest = int(given.limit), given.prompts.longest
        if prompt_cache is None:
            self._make_room(engine.first_budget(options, self.limit))
        elif self.longest + self.limit - 1 <= prompt_cache.max_length:
            engine.planner.allow_chunks()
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
        return self.longest + self.limit - 1 <= (self.engine.planner.steady or np.inf)

    def check_steady(self) -> None:
        if not self.is_steady:
            raise ValueError(
                f"{self.engine.planner.why_unsteady} A stream cannot take tokens back. Keep "
                "the prompt and `max_new_tokens` within that, or call the generator itself."
            )

    def steps(self) -> Iterator[GreedyState]:
        """The search after each token."""
        cache = self._read(self.given.prompts)
        now = self.compiled.begin(self.given, cache)
        for made in range(self.limit):
            if self.longest + made > self.compiled.size:
                cache, now = self._in_a_larger_cache(now, made)
            self._take_contents()
            cache, now = self.compiled.extend(self.given, cache, now)
            self._keep(cache, now.state.tokens)
            yield now
            if not to_numpy(now.running).any():
                return

    def ids(self) -> Iterator[Tensor]:
        for now in self.steps():
            if np.isnan(to_numpy(now.texts.scores)).any():
                if cause := self.engine.why_rows_fail():
                    raise ValueError(f"The stream cannot go on. {cause}")
                raise FloatingPointError("The model's logits are NaN, so the stream cannot go on.")
            yield now.last_ids

    def texts(self) -> Texts:
        if self.options.beam_size == self.options.num_results == 1:
            (last,) = collections.deque(self.steps(), maxlen=1)
            texts = blank_failures(last.texts, self.options.stopping(None, None, None))
        else:  # several texts grow from one prompt, so the cache keeps the prompt alone
            texts, _ = self.compiled.decode(self.given, self._read(self.given.prompts))
        texts = texts.of_width(self.limit, self.options.filler)
        return self.engine.checked(texts, self.options, self.given)

    def _make_room(self, budget: int, size: int | None = None) -> None:
        engine = self.engine
        size = engine.capacity_for(self.given, budget, size)
        self.compiled = CompiledDecoder(engine.compiler, engine.decoder(self.options), size)
        self.given = self.compiled.padded(self.given)

    def _in_a_larger_cache(self, now: GreedyState, made: int) -> tuple[Cache, GreedyState]:
        self._make_room(min(self.limit, GROWTH * made))
        self.check_steady()
        old, size, vocabulary = self.given.prompts, self.compiled.size, self.engine.vocabulary
        new, counts = ops.clip(now.texts.ids, 0, vocabulary.inputs - 1), 0 * old.lengths + made
        tokens = old.followed_by(new, counts, size, vocabulary.filler)
        texts = now.texts.of_width(size, self.options.filler)
        now = now._replace(state=now.state._replace(tokens=tokens), texts=texts)
        return self._read(Prompts(tokens, old.lengths + made, old.usable)), now

    def _read(self, prompts: Prompts) -> Cache:
        """A cache that has all but the last token of each prompt."""
        cache = None if self.prompt_cache is None else self._resume(self.prompt_cache, prompts)
        cache = cache or self.compiled.prefill(self.given.others, prompts)
        self._keep(cache, prompts.tokens)
        return cache

    def _resume(self, prompt_cache: PromptCache, prompts: Prompts) -> Cache | None:
        """From the beginning that the last call shares, or from nothing, a chunk at a time.

        None for rows of different lengths that cannot be wound back. Those need a prefill.
        """
        compiled, others = self.compiled, self.given.others
        tokens, goal = to_numpy(prompts.tokens), to_numpy(prompts.lengths) - 1
        plan, nothing = compiled.decoder.derived.plan, np.zeros_like(goal)

        def can_go_on(done: np.ndarray, position: np.ndarray) -> bool:
            in_step = np.array_equal(done, position) and len({*(goal - done)}) == 1
            return in_step or plan.rewinds(len(goal), compiled.size)

        self.source = compiled.source(others, len(goal))
        prompt_cache._user, prompt_cache.reused = self, 0
        if (old := self._take_contents()) and old.source.equals(self.source):
            position = to_numpy(old.cache.position)
            shared = np.logical_and.accumulate(to_numpy(old.tokens) == tokens, axis=1).sum(axis=1)
            done = np.min([shared, position, goal], axis=0)
            if FAILED not in position and can_go_on(done, position):
                prompt_cache.reused = int(done.min())
                return compiled.feed(old.cache, tokens, done, goal)
        if can_go_on(nothing, nothing):
            return compiled.feed(compiled.empty(others, len(goal)), tokens, nothing, goal)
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
