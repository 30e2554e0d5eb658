"""Greedy search."""

import math
from typing import NamedTuple

from keras import ops

from keras_attention._core.tensors import Nest, Tensor
from keras_attention._decoding.common import (
    SearchResult,
    Step,
    advance,
    blank_failures,
    loop,
    read_arguments,
    write,
)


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
    end_id: int,
    max_new_tokens: int,
    *,
    constants: Nest = None,
) -> SearchResult:
    """Takes the likeliest token at each step, until every row has ended.

    Args:
        step: `step(ids, state, constants) -> (logits, state)`, where `ids` is (batch,).
        state: A nest of batch-first tensors, whose shapes `step` keeps.
        start_ids: The first input of each row, (batch,).
        end_id: The token that ends a row.
        max_new_tokens: The most tokens that a row gets.
        constants: A nest of batch-first tensors that `step` only reads.

    Returns:
        `(ids, lengths, scores)`. `ids` is (batch, max_new_tokens), without the start token and
        padded with `end_id`. `lengths` counts the end token. A score is the sum of the
        log-probabilities.

    Example:
        >>> def count_down(ids, state, constants):
        ...     return keras.ops.one_hot(ids - 1, 5), state
        >>> ka.greedy_search(count_down, None, [3], end_id=0, max_new_tokens=4).ids.numpy().tolist()
        [[2, 1, 0, 0]]
    """
    state, start_ids, end_id, limit = read_arguments(state, start_ids, end_id, max_new_tokens)
    batch = ops.shape(start_ids)[0]

    def extend(now: Progress) -> Progress:
        log_probs, broken, state = advance(step, now.last_ids, now.state, constants, end_id)
        best = ops.where(broken, math.nan, ops.max(log_probs, axis=-1))
        choosing = ops.logical_and(now.running, ops.isfinite(best))
        tokens = ops.where(choosing, ops.cast(ops.argmax(log_probs, axis=-1), "int32"), end_id)
        result = SearchResult(
            ids=write(now.result.ids, now.position, tokens),
            lengths=now.result.lengths + ops.cast(now.running, "int32"),
            scores=now.result.scores + ops.where(now.running, best, 0.0),
        )
        return Progress(now.position + 1, tokens, ops.not_equal(tokens, end_id), state, result)

    def unfinished(now: Progress) -> Tensor:
        return ops.logical_and(now.position < limit, ops.any(now.running))

    empty = SearchResult(
        ids=ops.zeros((batch, limit), "int32") + end_id,
        lengths=ops.zeros((batch,), "int32"),
        scores=ops.zeros((batch,), "float32"),
    )
    start = Progress(ops.zeros((), "int32"), start_ids, ops.ones((batch,), "bool"), state, empty)
    return blank_failures(loop(unfinished, extend, start).result, end_id)
