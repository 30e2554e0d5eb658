"""What the searches share: their arguments, their result and the loop over a nested state."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from keras import ops, tree

from keras_attention._arguments import checks
from keras_attention._arguments.inputs import in_int32
from keras_attention._backend.nests import map_tensors, tensors_of, with_tensors
from keras_attention._backend.portable import is_minus_infinity
from keras_attention._backend.tensors import Nest, Tensor, dtype_of, same_shape, widen

Step: TypeAlias = Callable[[Tensor, Nest, Nest], tuple[Tensor, Nest]]


class SearchResult(NamedTuple):
    """The texts that a search or a `Generator` has made, as `(ids, lengths, scores)`.

    After `beam_search`, each field has a beam axis after the batch axis, best text first. A row
    with no text has a length of 0. Its score is -inf if every token was ruled out, and NaN if the
    model's logits were NaN.

    Attributes:
        ids: The new tokens, (batch, max_new_tokens), padded with the end token. The start token
            and the prompt are not included.
        lengths: The number of new tokens in each row, (batch,), including any end token.
        scores: The score of each text, (batch,). Higher is likelier.

    Examples:
        >>> def always_two(ids, state, constants):
        ...     return keras.ops.one_hot(0 * ids + 2, 3), state
        >>> ids, lengths, scores = ka.greedy_search(always_two, None, [1], 2, max_new_tokens=3)
        >>> ids.numpy().tolist(), lengths.numpy().tolist()
        ([[2, 2, 2]], [1])
    """

    ids: Tensor
    lengths: Tensor
    scores: Tensor


class Texts(NamedTuple):
    """A `SearchResult`, with each token's log-probability under the model."""

    ids: Tensor
    lengths: Tensor
    scores: Tensor
    token_scores: Tensor  # shaped as `ids`, and 0 past the end

    @classmethod
    def empty(cls, leading: tuple[Tensor, ...], width: Tensor, filler: Tensor) -> "Texts":
        ids, lengths = ops.zeros((*leading, width), "int32") + filler, ops.zeros(leading, "int32")
        return cls(ids, lengths, ops.zeros(leading, "float32"), ops.zeros_like(ids, "float32"))

    @property
    def result(self) -> SearchResult:
        return SearchResult(*self[:3])

    def of_width(self, width: int, filler: int) -> "Texts":
        """Cut, or filled up. There is no beam axis."""
        padding = (0, 0), (0, max(width - self.ids.shape[1], 0))
        return self._replace(
            ids=ops.pad(self.ids[:, :width], padding, constant_values=filler),
            token_scores=ops.pad(self.token_scores[:, :width], padding),
        )


class Rules(NamedTuple):
    """What a search does to the scores of the next tokens, before it chooses among them."""

    # First: `logits_fn(logits, ids, lengths)`, of the new text so far.
    logits_fn: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    # Then: `rank(scores, state, made)`, given the new state and how many tokens a row has made.
    rank: Callable[[Tensor, Nest, Tensor], Tensor] = lambda scores, state, made: scores

    def changed(self, logits: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
        if self.logits_fn is None:
            return logits
        new = self.logits_fn(logits, ids, lengths)
        if not ops.is_tensor(new) or not same_shape(tuple(new.shape), tuple(logits.shape)):
            rule = f"return a tensor of the shape of `logits`, {tuple(logits.shape)}"
            checks.refuse("logits_fn", rule, getattr(new, "shape", new))
        return ops.cast(new, dtype_of(logits))


def repeat_rows(nest: Nest, times: int) -> Nest:
    """Each row of each tensor, `times` in a row."""

    def repeat(x: Tensor) -> Tensor:
        return ops.take(x, ops.arange(ops.shape(x)[0] * times, dtype="int32") // times, axis=0)

    return nest if times == 1 else map_tensors(repeat, nest)


def only_if(condition: Tensor, change: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`change(x)`, or x. An option that is a tensor is compiled once for all its values."""
    if isinstance(condition, bool):
        return change(x) if condition else x
    return ops.cond(condition, lambda: change(x), lambda: x)


class Stopping(NamedTuple):
    """When a search stops."""

    ends: tuple[Tensor, ...]
    filler: Tensor  # the id that follows a text's end
    limit: Tensor  # the most tokens
    width: Tensor  # of the result. XLA must know it, but need not know `limit`
    budget: Tensor  # the search gives up after this many tokens, which are at most `limit`
    sequences: tuple[tuple[int, ...], ...] = ()  # each ends a text, as an end token does
    shortest: Tensor = 0  # the fewest tokens of a text that one of those ends

    @classmethod
    def read(cls, end_id: Any, max_new_tokens: Any) -> "Stopping":
        ends = read_ids("end_id", end_id)
        limit = checks.integer_or_tensor("max_new_tokens", max_new_tokens)
        return cls(ends, ends[0] if ends else 0, limit, limit, limit)

    def has_ended(self, ids: Tensor, position: Tensor, tokens: Tensor) -> Tensor:
        """Whether each text of `ids` ends with its token at `position`, which is in `tokens`."""
        ended = among(tokens, self.ends)
        for sequence in self.sequences:
            at = position + 1 - len(sequence) + ops.arange(len(sequence), dtype="int32")
            last = ops.take(ids, ops.maximum(at, 0), axis=len(ids.shape) - 1)
            same = ops.logical_and(ops.equal(last, np.array(sequence, "int32")), at >= 0)
            ends_here = ops.logical_and(ops.all(same, axis=-1), position + 1 >= self.shortest)
            ended = ops.logical_or(ended, ends_here)
        return ended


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
    given = ops.convert_to_tensor(start_ids)
    if len(given.shape) != 1:
        checks.refuse_shape("start_ids", "have shape (batch,)", given.shape)
    if "int" not in dtype_of(given):
        checks.refuse("start_ids", "hold integers", given)
    ids = in_int32(given, "`start_ids` must fit int32.")
    return map_tensors(ops.convert_to_tensor, state), ids


def checked_step(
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
    total = ops.sum(logits, axis=-1)
    broken = ops.logical_or(ops.isnan(total), is_minus_infinity(-total))
    undefined = ops.logical_or(broken, ops.isnan(log_probs[:, 0]))
    return ops.where(ops.expand_dims(undefined, -1), -math.inf, log_probs), broken


def of_tokens(log_probs: Tensor, tokens: Tensor) -> Tensor:
    """Each token's entry on the last axis."""
    vocabulary, count = ops.shape(log_probs)[-1], math.prod(ops.shape(tokens))
    starts = ops.reshape(ops.arange(count, dtype="int32") * vocabulary, ops.shape(tokens))
    return ops.take(ops.reshape(log_probs, (-1,)), starts + tokens, axis=0)


def blank_failures(texts: Texts, stop: Stopping) -> Texts:
    found = ops.isfinite(texts.scores)
    return Texts(
        ops.where(ops.expand_dims(found, -1), texts.ids, stop.filler),
        ops.where(found, texts.lengths, 0),
        texts.scores,
        ops.where(ops.expand_dims(found, -1), texts.token_scores, 0.0),
    )


def while_loop(go_on: Callable[[Nest], Tensor], body: Callable[[Nest], Nest], start: Nest) -> Nest:
    """`ops.while_loop` over any nest, None included, that keeps each tensor's static shape."""

    def shaped(x: Tensor, like: Tensor) -> Tensor:
        sizes = [ops.shape(x)[i] if n is None else n for i, n in enumerate(like.shape)]
        return ops.reshape(x, tuple(sizes))

    def flat_body(*old: Tensor) -> tuple[Tensor, ...]:
        new = tensors_of(body(with_tensors(start, old)))
        return tuple(shaped(x, like) for x, like in zip(new, old, strict=True))

    def flat_go_on(*old: Tensor) -> Tensor:
        return go_on(with_tensors(start, old))

    return with_tensors(start, ops.while_loop(flat_go_on, flat_body, tensors_of(start)))


def with_token(ids: Tensor, position: Tensor, tokens: Tensor) -> Tensor:
    """`ids` with `tokens` at `position` of its last axis."""
    here = ops.equal(ops.arange(ops.shape(ids)[-1], dtype="int32"), position)
    return ops.where(here, ops.expand_dims(tokens, -1), ids)
