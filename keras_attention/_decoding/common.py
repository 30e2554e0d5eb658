"""What both searches share: their arguments, their result and the loop over a nested state."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from keras import ops, tree

from keras_attention._core import checks
from keras_attention._core.portable import is_minus_infinity
from keras_attention._core.tensors import Nest, Tensor, dtype_of, same_shape, widen

Step: TypeAlias = Callable[[Tensor, Nest, Nest], tuple[Tensor, Nest]]
Carry = TypeVar("Carry")


class SearchResult(NamedTuple):
    """What a search returns. Beam search adds a beam axis after batch, best first.

    Where there is no hypothesis, the length is 0. The score is then -inf if every token was ruled
    out, and NaN if the row's logits were NaN.

    Example:
        >>> def always_two(ids, state, constants):
        ...     return keras.ops.one_hot(0 * ids + 2, 3), state
        >>> ids, lengths, scores = ka.greedy_search(always_two, None, [1], 2, max_new_tokens=3)
        >>> ids.numpy().tolist(), lengths.numpy().tolist()
        ([[2, 2, 2]], [1])
    """

    ids: Tensor  # (batch, max_new_tokens), without the start token, padded with the end token
    lengths: Tensor  # (batch,), counting the end token if there is one
    scores: Tensor  # (batch,)


def map_tensors(function: Callable[[Tensor], Tensor], nest: Nest) -> Nest:
    return tree.map_structure(lambda x: None if x is None else function(x), nest)


def read_arguments(
    state: Nest, start_ids: Any, end_id: Any, max_new_tokens: Any
) -> tuple[Nest, Tensor, Tensor, Tensor]:
    start_ids = ops.convert_to_tensor(start_ids)
    if len(start_ids.shape) != 1:
        checks.refuse_shape("start_ids", "have shape (batch,)", start_ids.shape)
    if "int" not in dtype_of(start_ids):
        checks.refuse("start_ids", "hold integers", start_ids)
    return (
        map_tensors(ops.convert_to_tensor, state),
        ops.cast(start_ids, "int32"),
        checks.integer_or_tensor("end_id", end_id, minimum=0),
        checks.integer_or_tensor("max_new_tokens", max_new_tokens),
    )


def advance(
    step: Step, ids: Tensor, state: Nest, constants: Nest, end_id: Tensor
) -> tuple[Tensor, Tensor, Nest]:
    """Calls `step`. Returns float32 log-probabilities, which rows were NaN, and the new state.

    Such a row, like one whose logits are all -inf, gets -inf for every token.
    """
    logits, new_state = step(ids, state, constants)
    if len(logits.shape) != 2:
        checks.refuse_shape("logits", "have shape (batch, vocabulary)", logits.shape)
    if isinstance(end_id, int) and logits.shape[1] is not None and end_id >= logits.shape[1]:
        checks.refuse("end_id", f"be below the vocabulary's size, {logits.shape[1]}", end_id)
    old, new = (
        [None if x is None else tuple(x.shape) for x in tree.flatten(nest)]
        for nest in (state, new_state)
    )
    if len(old) != len(new) or not all(map(same_shape, old, new)):
        raise ValueError(
            "`step` must return a state with the structure and shapes of the one that it was "
            f"given, {old}; preallocate whatever grows. Received: shapes {new}"
        )
    logits = widen(logits)
    log_probs = ops.cast(ops.log_softmax(logits, axis=-1), "float32")
    undefined = ops.any(ops.isnan(log_probs), axis=-1)
    broken = ops.logical_and(undefined, ops.logical_not(ops.all(is_minus_infinity(logits), -1)))
    return ops.where(ops.expand_dims(undefined, -1), -math.inf, log_probs), broken, new_state


def blank_failures(result: SearchResult, end_id: Tensor) -> SearchResult:
    found = ops.isfinite(result.scores)
    ids = ops.where(ops.expand_dims(found, -1), result.ids, end_id)
    return SearchResult(ids, ops.where(found, result.lengths, 0), result.scores)


def loop(go_on: Callable[[Carry], Tensor], body: Callable[[Carry], Carry], start: Carry) -> Carry:
    """`ops.while_loop` over any nest, None included, that keeps each tensor's static shape."""

    def flatten(carry: Carry) -> tuple[Tensor, ...]:
        return tuple(x for x in tree.flatten(carry) if x is not None)

    def unflatten(tensors: tuple[Tensor, ...]) -> Any:
        remaining = iter(tensors)
        flat = [None if x is None else next(remaining) for x in tree.flatten(start)]
        return tree.pack_sequence_as(start, flat)

    def flat_body(*old: Tensor) -> tuple[Tensor, ...]:
        new = flatten(body(unflatten(old)))
        return tuple(ops.reshape(x, ops.shape(like)) for x, like in zip(new, old, strict=True))

    last = ops.while_loop(lambda *old: go_on(unflatten(old)), flat_body, flatten(start))
    result: Carry = unflatten(last)
    return result


def write(ids: Tensor, position: Tensor, tokens: Tensor) -> Tensor:
    """`ids` with `tokens` at `position` of its last axis."""
    here = ops.equal(ops.arange(ops.shape(ids)[-1], dtype="int32"), position)
    return ops.where(here, ops.expand_dims(tokens, -1), ids)
