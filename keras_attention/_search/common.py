"""What the searches share: their arguments, their result and the loop over a nested state."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from keras import ops, tree

from keras_attention._arguments import checks
from keras_attention._backend.portable import is_minus_infinity
from keras_attention._backend.tensors import Nest, Tensor, dtype_of, same_shape, widen

Step: TypeAlias = Callable[[Tensor, Nest, Nest], tuple[Tensor, Nest]]
# Changes the scores of the next tokens, given the new state and how many tokens a row has made.
Rules: TypeAlias = Callable[[Tensor, Nest, Tensor], Tensor]
Carry = TypeVar("Carry")


class SearchResult(NamedTuple):
    """What a search returns. Beam search adds a beam axis after batch, best first.

    Where there is no hypothesis, the length is 0. The score is then -inf if every token was ruled
    out, and NaN if the row's logits were NaN.

    Examples:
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


class Stopping(NamedTuple):
    """When a search stops."""

    ends: tuple[Tensor, ...]
    limit: Tensor  # the most tokens
    width: Tensor  # of the result. XLA must know it, but need not know `limit`
    budget: Tensor  # the search gives up after this many tokens, which are at most `limit`

    @classmethod
    def read(cls, end_id: Any, max_new_tokens: Any) -> "Stopping":
        limit = checks.integer_or_tensor("max_new_tokens", max_new_tokens)
        return cls(read_ids("end_id", end_id), limit, limit, limit)

    @property
    def filler(self) -> Tensor:
        return self.ends[0] if self.ends else 0

    def is_end(self, tokens: Tensor) -> Tensor:
        return among(tokens, self.ends)


def read_ids(name: str, ids: Any) -> tuple[Tensor, ...]:
    """One id, several, or None."""
    is_several = isinstance(ids, Iterable) and len(getattr(ids, "shape", [0])) > 0
    given = [] if ids is None else ids if is_several else [ids]
    return tuple(checks.integer_or_tensor(name, x, minimum=0) for x in given)


def check_ids(name: str, ids: Iterable[Tensor], vocabulary: int | None) -> None:
    for x in ids:
        if isinstance(x, int) and vocabulary is not None and x >= vocabulary:
            checks.refuse(name, f"be below the vocabulary's size, {vocabulary}", x)


def among(tokens: Tensor, ids: Iterable[Tensor]) -> Tensor:
    found = ops.not_equal(tokens, tokens)
    for x in ids:
        found = ops.logical_or(found, ops.equal(tokens, x))
    return found


def read_start(state: Nest, start_ids: Any) -> tuple[Nest, Tensor]:
    start_ids = ops.convert_to_tensor(start_ids)
    if len(start_ids.shape) != 1:
        checks.refuse_shape("start_ids", "have shape (batch,)", start_ids.shape)
    if "int" not in dtype_of(start_ids):
        checks.refuse("start_ids", "hold integers", start_ids)
    return map_tensors(ops.convert_to_tensor, state), ops.cast(start_ids, "int32")


def advance(
    step: Step, ids: Tensor, state: Nest, constants: Nest, stop: Stopping
) -> tuple[Tensor, Nest]:
    """Calls `step`, and checks what it returns."""
    logits, new_state = step(ids, state, constants)
    if len(logits.shape) != 2:
        checks.refuse_shape("logits", "have shape (batch, vocabulary)", logits.shape)
    check_ids("end_id", stop.ends, logits.shape[1])
    old, new = (
        [None if x is None else tuple(x.shape) for x in tree.flatten(nest)]
        for nest in (state, new_state)
    )
    if len(old) != len(new) or not all(map(same_shape, old, new)):
        raise ValueError(
            "`step` must return a state with the structure and shapes of the one that it was "
            f"given, {old}; preallocate whatever grows. Received: shapes {new}"
        )
    return widen(logits), new_state


def log_probabilities(logits: Tensor) -> tuple[Tensor, Tensor]:
    """In float32, and which rows were NaN. Those, like rows of nothing but -inf, are all -inf."""
    log_probs = ops.cast(ops.log_softmax(logits, axis=-1), "float32")
    undefined = ops.any(ops.isnan(log_probs), axis=-1)
    broken = ops.logical_and(undefined, ops.logical_not(ops.all(is_minus_infinity(logits), -1)))
    return ops.where(ops.expand_dims(undefined, -1), -math.inf, log_probs), broken


def of_tokens(log_probs: Tensor, tokens: Tensor) -> Tensor:
    """Each token's entry on the last axis."""
    vocabulary, count = ops.shape(log_probs)[-1], math.prod(ops.shape(tokens))
    starts = ops.reshape(ops.arange(count, dtype="int32") * vocabulary, ops.shape(tokens))
    return ops.take(ops.reshape(log_probs, (-1,)), starts + tokens, axis=0)


def blank_failures(result: SearchResult, stop: Stopping) -> SearchResult:
    found = ops.isfinite(result.scores)
    ids = ops.where(ops.expand_dims(found, -1), result.ids, stop.filler)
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
