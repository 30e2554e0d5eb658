"""Greedy search and sampling, which are one loop: sampling takes the best of noisy scores."""

import math
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_attention._backend.portable import argmax
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._base.seeds import read_seed
from keras_attention._search.common import (
    Rules,
    SearchResult,
    Step,
    Stopping,
    advance,
    blank_failures,
    log_probabilities,
    loop,
    of_tokens,
    read_start,
    write,
)
from keras_attention._search.exporting import announce
from keras_attention._search.sampling import Sampling, fresh_seed


class Progress(NamedTuple):
    position: Tensor
    last_ids: Tensor
    running: Tensor
    state: Nest
    result: SearchResult


def greedy_search(
    step: Step,
    state: Nest,
    start_ids: Tensor,
    end_id: Any,
    max_new_tokens: int,
    *,
    constants: Nest = None,
) -> SearchResult:
    """Takes the likeliest token at each step, until every row has ended.

    Args:
        step: `step(ids, state, constants) -> (logits, state)`, where `ids` is (batch,).
        state: A nest of batch-first tensors, whose shapes `step` keeps.
        start_ids: The first input of each row, (batch,).
        end_id: The token that ends a row, several of them, or None.
        max_new_tokens: The most tokens that a row gets.
        constants: A nest of batch-first tensors that `step` only reads.

    Returns:
        `(ids, lengths, scores)`. `ids` is (batch, max_new_tokens), without the start token and
        padded with the first `end_id`. `lengths` counts the end token. A score is the sum of the
        log-probabilities.

    Examples:
        >>> def count_down(ids, state, constants):
        ...     return keras.ops.one_hot(ids - 1, 5), state
        >>> ka.greedy_search(count_down, None, [3], end_id=0, max_new_tokens=4).ids.numpy().tolist()
        [[2, 1, 0, 0]]
    """
    return follow_one(step, state, start_ids, Stopping.read(end_id, max_new_tokens), constants)[0]


def sample_search(
    step: Step,
    state: Nest,
    start_ids: Tensor,
    end_id: Any,
    max_new_tokens: int,
    *,
    constants: Nest = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: Any = None,
) -> SearchResult:
    """Draws each token at random. The other arguments and the result are `greedy_search`'s.

    A score sums the log-probabilities that `step` gave, before any of these options.

    Args:
        temperature: Divides the logits. At 0, this is greedy search.
        top_k: Draws only among this many likeliest tokens.
        top_p: Then only among the fewest likeliest that have this probability together.
        seed: An integer gives the same draws at each call. A `keras.random.SeedGenerator`, or
            None, gives new ones.

    Examples:
        >>> def coin(ids, state, constants):
        ...     return keras.ops.log([[0.45, 0.45, 0.1]]), state
        >>> result = ka.sample_search(coin, None, [0], None, max_new_tokens=50, top_k=2, seed=0)
        >>> np.unique(result.ids).tolist()
        [0, 1]
    """
    stop = Stopping.read(end_id, max_new_tokens)
    announce(stop.ends, seeds=seed if isinstance(seed, keras.random.SeedGenerator) else None)
    sampling, seed = (
        Sampling.read(temperature, top_k, top_p),
        fresh_seed() if seed is None else read_seed(seed),
    )
    return follow_one(
        step, state, start_ids, stop, constants, lambda x, _, made: sampling(x, seed, made)
    )[0]


def follow_one(
    step: Step,
    state: Nest,
    start_ids: Tensor,
    stop: Stopping,
    constants: Nest,
    rules: Rules | None = None,
) -> tuple[SearchResult, Tensor]:
    """The result, and whether the search came to its end within the budget."""
    state, start_ids = read_start(state, start_ids)
    batch = ops.shape(start_ids)[0]
    announce(stop.ends)

    def extend(now: Progress) -> Progress:
        logits, state = advance(step, now.last_ids, now.state, constants, stop)
        log_probs, broken = log_probabilities(logits)
        ranking = log_probs if rules is None else rules(logits, state, now.position)
        tokens = argmax(ranking)
        gain = ops.max(ranking, axis=-1)
        if rules is not None:  # which may have left no token at all
            gain = ops.where(ops.isfinite(gain), of_tokens(log_probs, tokens), -math.inf)
        gain = ops.where(broken, math.nan, gain)
        choosing = ops.logical_and(now.running, ops.isfinite(gain))
        tokens = ops.where(choosing, tokens, stop.filler)
        result = SearchResult(
            ids=write(now.result.ids, now.position, tokens),
            lengths=now.result.lengths + ops.cast(now.running, "int32"),
            scores=now.result.scores + ops.where(now.running, gain, 0.0),
        )
        running = ops.logical_and(choosing, ops.logical_not(stop.is_end(tokens)))
        return Progress(now.position + 1, tokens, running, state, result)

    def unfinished(now: Progress) -> Tensor:
        return ops.logical_and(now.position < stop.budget, ops.any(now.running))

    empty = SearchResult(
        ids=ops.zeros((batch, stop.width), "int32") + stop.filler,
        lengths=ops.zeros((batch,), "int32"),
        scores=ops.zeros((batch,), "float32"),
    )
    start = Progress(ops.zeros((), "int32"), start_ids, ops.ones((batch,), "bool"), state, empty)
    last = loop(unfinished, extend, start)
    is_done = ops.logical_or(last.position >= stop.limit, ops.logical_not(ops.any(last.running)))
    return blank_failures(last.result, stop), is_done
