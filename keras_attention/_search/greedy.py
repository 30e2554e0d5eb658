"""Greedy search and sampling, which are one loop: sampling takes the best of noisy scores."""

import math
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_attention._backend.portable import argmax, is_possible
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._search.common import (
    Rules,
    SearchResult,
    Step,
    Stopping,
    Texts,
    blank_failures,
    checked_step,
    log_probabilities,
    of_tokens,
    read_start,
    while_loop,
    with_token,
)
from keras_attention._search.exporting import tell_export
from keras_attention._search.sampling import Sampling, sampling_seed


class GreedyState(NamedTuple):
    position: Tensor
    last_ids: Tensor  # the filler, in a row that had ended before
    running: Tensor
    state: Nest
    texts: Texts


def greedy_search(
    step: Step,
    state: Nest,
    start_ids: Tensor,
    end_id: Any,
    max_new_tokens: int,
    *,
    constants: Nest = None,
) -> SearchResult:
    """Generates by taking the likeliest token at each step, until every row has ended.

    Args:
        step: Your decoder, as a function `step(ids, state, constants) -> (logits, state)`. `ids`
            holds each row's last token, (batch,), and `logits` is (batch, vocabulary).
        state: The decoder's first state: any nest of tensors whose first axis is the batch. `step`
            must return a state with the same shapes.
        start_ids: The first token of each row, (batch,).
        end_id: The token that ends a row, a list of such tokens, or None.
        max_new_tokens: The largest number of tokens to generate for a row.
        constants: Tensors that `step` reads but does not change, such as an encoder's output.

    Returns:
        A `SearchResult`. Each score is the sum of its tokens' log-probabilities.

    Examples:
        >>> def count_down(ids, state, constants):
        ...     return keras.ops.one_hot(ids - 1, 5), state
        >>> ka.greedy_search(count_down, None, [3], end_id=0, max_new_tokens=4).ids.numpy().tolist()
        [[2, 1, 0, 0]]
    """
    search = GreedySearch(step, Stopping.read(end_id, max_new_tokens), constants)
    return search.run(state, start_ids)[0].result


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
    """Generates by drawing each token at random, until every row has ended.

    Args:
        step: Your decoder, as for `greedy_search`.
        state: The decoder's first state.
        start_ids: The first token of each row, (batch,).
        end_id: The token that ends a row, a list of such tokens, or None.
        max_new_tokens: The largest number of tokens to generate for a row.
        constants: Tensors that `step` reads but does not change.
        temperature: The logits are divided by this. At 0, the search is greedy.
        top_k: Only this many of the likeliest tokens can be drawn.
        top_p: Of those, only the likeliest tokens whose probabilities add up to this can be drawn.
        seed: An integer gives the same draws at each call. A `keras.random.SeedGenerator`, or
            None, gives new draws.

    Returns:
        A `SearchResult`. Each score is the sum of its tokens' log-probabilities as `step` gave
            them, so `temperature`, `top_k` and `top_p` do not change it.

    Examples:
        >>> def coin(ids, state, constants):
        ...     return keras.ops.log([[0.45, 0.45, 0.1]]), state
        >>> result = ka.sample_search(coin, None, [0], None, max_new_tokens=50, top_k=2, seed=0)
        >>> np.unique(result.ids).tolist()
        [0, 1]
    """
    stop = Stopping.read(end_id, max_new_tokens)
    tell_export(stop.ends, seeds=seed if isinstance(seed, keras.random.SeedGenerator) else None)
    sampling = Sampling.read(temperature, top_k, top_p)
    seed = sampling_seed(seed)
    rules = Rules(rank=lambda scores, _, made: sampling(scores, seed, made))
    return GreedySearch(step, stop, constants, rules).run(state, start_ids)[0].result


class GreedySearch(NamedTuple):
    """Follows one text for each row. A stream calls `extend` itself, and `run` loops over it."""

    step: Step
    stop: Stopping
    constants: Nest
    rules: Rules = Rules()

    def run(self, state: Nest, start_ids: Tensor) -> tuple[Texts, Tensor]:
        """The texts, and whether the search came to its end within the budget."""
        tell_export(self.stop.ends)

        def goes_on(now: GreedyState) -> Tensor:
            return ops.logical_and(now.position < self.stop.budget, ops.any(now.running))

        last = while_loop(goes_on, self.extend, begin(*read_start(state, start_ids), self.stop))
        all_ended = ops.logical_not(ops.any(last.running))
        is_done = ops.logical_or(last.position >= self.stop.limit, all_ended)
        return blank_failures(last.texts, self.stop), is_done

    def extend(self, now: GreedyState) -> GreedyState:
        stop, rules, old = self.stop, self.rules, now.texts
        logits, state = checked_step(self.step, now.last_ids, now.state, self.constants, stop)
        log_probs, broken = log_probabilities(logits)
        ranking = rules.rank(rules.changed(logits, old.ids, old.lengths), state, now.position)
        tokens = argmax(ranking)
        has_a_choice = is_possible(ops.max(ranking, axis=-1))  # the rules may have left none
        gain = ops.where(has_a_choice, of_tokens(log_probs, tokens), -math.inf)
        gain = ops.where(now.running, ops.where(broken, math.nan, gain), 0.0)
        choosing = ops.logical_and(now.running, ops.isfinite(gain))
        tokens = ops.where(choosing, tokens, stop.filler)
        texts = Texts(
            ids=with_token(old.ids, now.position, tokens),
            lengths=old.lengths + ops.cast(now.running, "int32"),
            scores=old.scores + gain,
            token_scores=with_token(old.token_scores, now.position, gain),
        )
        goes_on = ops.logical_not(stop.has_ended(texts.ids, now.position, tokens))
        return GreedyState(
            now.position + 1, tokens, ops.logical_and(choosing, goes_on), state, texts
        )


def begin(state: Nest, start_ids: Tensor, stop: Stopping) -> GreedyState:
    rows = ops.shape(start_ids)[:1]
    texts = Texts.empty(rows, stop.width, stop.filler)
    return GreedyState(ops.zeros((), "int32"), start_ids, ops.ones(rows, "bool"), state, texts)
