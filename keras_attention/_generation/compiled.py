"""The compiled parts of a call or a stream, between which Python holds the cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_attention._backend import compiling
from keras_attention._backend.tensors import Nest, Tensor, as_int32, to_numpy
from keras_attention._generation.compiler import Compiler
from keras_attention._generation.decoder import Decoder
from keras_attention._generation.prompt_cache import Source
from keras_attention._generation.prompts import Prompts
from keras_attention._generation.searching import CallInputs, Search, Sizes
from keras_attention._search.common import Texts
from keras_attention._search.greedy import GreedyState, begin
from keras_attention._stepping.step import Cache, failed_unless

CHUNK = 32  # tokens that are read at once. One size serves all turns, so none compiles again.
LEAST_WIDTH = 32


def rounded_up(positions: int) -> int:
    """XLA compiles again for each size, so a size is a power of two."""
    return max(LEAST_WIDTH, 1 << (positions - 1).bit_length())


class CompiledDecoder(NamedTuple):
    """For a cache of one `size`. A method that returns a cache has used up the one it was given."""

    compiler: Compiler
    decoder: Decoder
    size: int

    def source(self, others: list[Tensor], batch: int) -> Source:
        """What a cache made now would depend on, by which a `PromptCache` notices a change.

        Copying the weights would be too slow, so each of their rows is reduced to one number.
        """

        def digest(*_: None) -> tuple[None, Tensor]:
            parts = [ops.zeros((1,))]
            for weight in self.decoder.model.layer.weights:
                x = ops.reshape(ops.cast(weight, "float32"), (-1, (1, *weight.shape)[-1]))
                vector = np.random.default_rng(0).uniform(1, 2, (x.shape[1], 1)).astype("float32")
                parts.append(ops.reshape(ops.matmul(x, vector), (-1,)))
            return None, ops.concatenate(parts)

        weights = to_numpy(self.compiler.run("digest", digest, None, None)[1])
        arrays = [*(to_numpy(x).copy() for x in others), weights.view("int32")]  # NaN equals itself
        return Source(self.decoder.derived.plan, self.size, batch, arrays)

    def padded(self, given: CallInputs) -> CallInputs:
        tokens = given.prompts.resized(self.size, self.decoder.vocabulary.filler)
        return given._replace(prompts=given.prompts._replace(tokens=tokens))

    def empty(self, others: list[Tensor], batch: int) -> Cache:
        def run(_: None, given: tuple[list[Tensor], Tensor]) -> tuple[None, Cache]:
            return None, self.decoder.derived.empty(given[0], ops.shape(given[1])[0], self.size)

        cache: Cache = self._run("empty", run, None, (others, ops.zeros((batch,))))[1]
        return cache

    def prefill(self, others: list[Tensor], prompts: Prompts) -> Cache:
        def run(_: None, given: tuple[list[Tensor], Prompts]) -> tuple[None, Cache]:
            return None, self.decoder.prefill(*given, self.size)

        width = rounded_up(int(to_numpy(prompts.lengths).max()))
        prompts = prompts._replace(tokens=prompts.tokens[:, :width])
        cache: Cache = self._run("prefill", run, None, (others, prompts))[1]
        return cache

    def feed(self, cache: Cache, tokens: np.ndarray, done: np.ndarray, goal: np.ndarray) -> Cache:
        """Reads each row's `tokens` from `done` up to `goal`.

        A cache that can be wound back takes whole chunks, and then forgets the excess.
        """

        def run(states: Nest, rest: tuple[Tensor, Cache]) -> tuple[Nest, Tensor]:
            _, cache = self.decoder.derived.step([rest[0]], rest[1]._replace(states=states))
            return cache.states, cache.position >= 0

        rewinds = self.decoder.derived.plan.rewinds(len(goal), self.size)
        position = as_int32(goal)
        while (left := int((goal - done).max())) > 0:
            steps = min(CHUNK, self.size) if rewinds or left >= CHUNK else 1
            start = np.minimum(done, self.size - steps)
            chunk = np.take_along_axis(tokens, start[:, None] + np.arange(steps), axis=1)
            rest = as_int32(chunk), cache._replace(position=as_int32(start), states={})
            states, is_sound = self._run(("chunk", steps), run, cache.states, rest)
            position = failed_unless(is_sound, position)
            cache, done = cache._replace(states=states), np.minimum(start + steps, goal)
        return cache._replace(position=position)

    def begin(self, given: CallInputs, cache: Cache) -> GreedyState:
        search = self._search(given, cache)
        return begin(*search.start(cache.position, None), search.stop)

    def extend(
        self, given: CallInputs, cache: Cache, now: GreedyState
    ) -> tuple[Cache, GreedyState]:
        """One more token."""

        def run(
            states: Nest, rest: tuple[CallInputs, Cache, GreedyState]
        ) -> tuple[Nest, GreedyState]:
            given, cache, now = rest
            search = self._search(given, cache).greedy(cache.rows)
            now = search.extend(now._replace(state=now.state._replace(inner=states)))
            return now.state.inner, now._replace(state=now.state._replace(inner=None))

        rest = given, cache._replace(states={}), now
        states, now = self._run(("token", self.decoder.options), run, cache.states, rest)
        return cache._replace(position=now.state.position, states=states), now

    def decode(self, given: CallInputs, cache: Cache) -> tuple[Texts, Tensor]:
        """A whole search, which leaves the cache as it is."""

        def run(_: None, both: tuple[CallInputs, Cache]) -> tuple[None, tuple[Texts, Tensor]]:
            return None, self.decoder.decode(*both, self.sizes)

        both = given, compiling.as_tensors(cache)
        texts, is_done = self._run(("decode", self.decoder.options), run, None, both)[1]
        return texts, is_done

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.size, self.size)

    def _search(self, given: CallInputs, cache: Cache) -> Search:
        return self.decoder.search(given, self.sizes, self.decoder.stepping(cache.shared))

    def _run(self, key: Any, function: Callable[..., Any], state: Nest, argument: Nest) -> Any:
        def unchanging(state: Nest, argument: Nest) -> Any:
            with compiling.unchanging(self.decoder.model.layer):
                return function(state, argument)

        key = key, self.decoder.derived.plan, self.size
        return self.compiler.run(key, unchanging, state, argument)
