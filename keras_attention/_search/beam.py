"""Beam search."""

import math
from typing import Any, NamedTuple

from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.nests import map_tensors
from keras_attention._backend.portable import is_possible, pick, places
from keras_attention._backend.tensors import Nest, Tensor, smaller
from keras_attention._search.common import (
    Rules,
    SearchResult,
    Step,
    Stopping,
    Texts,
    blank_failures,
    checked_step,
    log_probabilities,
    read_start,
    repeat_rows,
    while_loop,
    with_token,
)
from keras_attention._search.exporting import tell_export


class BeamState(NamedTuple):
    position: Tensor
    last_ids: Tensor  # (batch · beams,)
    state: Nest  # (batch · beams, ...)
    ids: Tensor  # (batch, beams, max_new_tokens): the hypotheses that go on
    token_scores: Tensor  # of those, under the model
    log_probs: Tensor  # (batch, beams), after the rules: -inf for a beam that holds none
    finished: Texts
    broken: Tensor  # (batch,): a hypothesis met NaN


def beam_search(
    step: Step,
    state: Nest,
    start_ids: Tensor,
    end_id: Any,
    max_new_tokens: int,
    *,
    constants: Nest = None,
    beam_size: int = 4,
    length_penalty: float = 0.6,
) -> SearchResult:
    """Generates by keeping the `beam_size` likeliest texts at each step.

    A text that ends is set aside, and the others go on. The search stops when no unfinished text
    can still beat the finished ones. With a `beam_size` of 1, this is greedy search.

    Args:
        step: Your decoder, as for `greedy_search`. Here `ids` is (batch · beams,).
        state: The decoder's first state: any nest of tensors whose first axis is the batch. The
            search repeats it for each beam, and reorders it at each step.
        start_ids: The first token of each row, (batch,).
        end_id: The token that ends a text, a list of such tokens, or None.
        max_new_tokens: The largest number of tokens in a text. A text that is cut off at this
            length competes with the texts that ended.
        constants: Tensors that `step` reads but does not change. They are repeated for each beam,
            and never reordered.
        beam_size: How many texts to keep, and to return, for each row.
        length_penalty: A higher value favours longer texts. A score is the sum of the tokens'
            log-probabilities, divided by ((5 + length) / 6) ** length_penalty (Wu et al., 2016).

    Returns:
        A `SearchResult` with a beam axis after the batch axis, best text first. If there are fewer
            texts than beams, the spare beams have a length of 0 and a score of -inf.

    Examples:
        >>> def count_down(ids, state, constants):
        ...     return 9 * keras.ops.one_hot(ids - 1, 5), state
        >>> result = ka.beam_search(count_down, None, [3], end_id=0, max_new_tokens=4, beam_size=2)
        >>> result.ids.numpy()[0, 0].tolist(), tuple(result.scores.shape)
        ([2, 1, 0, 0], (1, 2))
    """
    stop = Stopping.read(end_id, max_new_tokens)
    options = BeamOptions.read(beam_size, length_penalty)
    return follow_beams(step, state, start_ids, stop, constants, options, Rules())[0].result


class BeamOptions(NamedTuple):
    size: int
    length_penalty: Tensor
    wanted: int = 0  # how many of the best hypotheses must be final. By default, all

    @classmethod
    def read(cls, beam_size: Any, length_penalty: Any) -> "BeamOptions":
        if not checks.is_number(length_penalty):
            checks.refuse("length_penalty", "be a finite number", length_penalty)
        return cls(checks.integer("beam_size", beam_size), length_penalty)

    def divisor(self, length: Tensor) -> Tensor:
        return ((5 + ops.cast(length, "float32")) / 6) ** self.length_penalty


def follow_beams(
    step: Step,
    state: Nest,
    start_ids: Tensor,
    stop: Stopping,
    constants: Nest,
    options: BeamOptions,
    rules: Rules,
) -> tuple[Texts, Tensor]:
    """The texts, and whether the search came to its end within the budget."""
    state, start_ids = read_start(state, start_ids)
    batch, beams = ops.shape(start_ids)[0], options.size
    tell_export(stop.ends, beams)

    def choices_after(now: BeamState, logits: Tensor, own: Tensor, state: Nest) -> Tensor:
        if rules.logits_fn is not None:
            ids = ops.reshape(now.ids, (batch * beams, -1))
            new = rules.changed(logits, ids, ops.zeros_like(now.last_ids) + now.position)
            # A banned token leaves the others as they are, and a favoured one stays below 0.
            totals = (ops.logsumexp(x, axis=-1, keepdims=True) for x in (logits, new))
            new = ops.cast(new - ops.maximum(*totals), "float32")
            own = ops.where(ops.logical_and(is_possible(own), is_possible(new)), new, -math.inf)
        return rules.rank(own, state, now.position)

    def extend(now: BeamState) -> BeamState:
        logits, state = checked_step(step, now.last_ids, now.state, beam_constants, stop)
        own, broken = log_probabilities(logits)
        # An empty beam's state means nothing, and may give NaN.
        broken = ops.logical_and(ops.reshape(broken, (batch, beams)), ops.isfinite(now.log_probs))
        choices = choices_after(now, logits, own, state)
        log_probs, parents, tokens = best_continuations(now.log_probs, choices)
        rows = parents + beams * ops.transpose(places(batch))  # among all of the batch's beams
        gains = ops.take(ops.reshape(own, (-1,)), rows * ops.shape(own)[1] + tokens, axis=0)
        ids = with_token(pick(now.ids, parents, axis=1), now.position, tokens)
        token_scores = with_token(pick(now.token_scores, parents, axis=1), now.position, gains)

        length = now.position + 1
        ends = ops.logical_or(stop.has_ended(ids, now.position, tokens), length >= stop.limit)
        scores = ops.where(ends, log_probs / options.divisor(length), -math.inf)
        ended = Texts(ids, ops.zeros_like(tokens) + length, scores, token_scores)
        finished, log_probs = best_of(now.finished, ended), ops.where(ends, -math.inf, log_probs)
        # A sum of log-probabilities only falls, so its best hope is the kindest penalty left.
        kindest = ops.maximum(options.divisor(stop.limit), options.divisor(length + 1))
        hope = ops.max(log_probs, axis=1, keepdims=True) / kindest
        to_beat = ops.expand_dims(finished.scores[:, options.wanted - 1], 1)
        return BeamState(
            position=length,
            last_ids=ops.reshape(tokens, (-1,)),
            state=map_tensors(lambda x: ops.take(x, ops.reshape(rows, (-1,)), axis=0), state),
            ids=ids,
            token_scores=token_scores,
            # A row that cannot improve is emptied, so that what others still need cannot break it.
            log_probs=ops.where(hope > to_beat, log_probs, -math.inf),
            finished=finished,
            broken=ops.logical_or(now.broken, ops.any(broken, axis=1)),
        )

    def is_open(now: BeamState) -> Tensor:
        return ops.any(is_possible(now.log_probs))

    def goes_on(now: BeamState) -> Tensor:
        return ops.logical_and(now.position < stop.budget, is_open(now))

    beam_constants = repeat_rows(constants, beams)
    empty = Texts.empty((batch, beams), stop.width, stop.filler)
    start = BeamState(
        position=ops.zeros((), "int32"),
        last_ids=repeat_rows(start_ids, beams),
        state=repeat_rows(state, beams),
        ids=empty.ids,
        token_scores=empty.token_scores,
        log_probs=ops.where(ops.arange(beams) > 0, -math.inf, empty.scores),  # all start alike
        finished=empty._replace(scores=empty.scores - math.inf),
        broken=ops.zeros((batch,), "bool"),
    )
    last = while_loop(goes_on, extend, start)
    scores = ops.where(ops.expand_dims(last.broken, 1), math.nan, last.finished.scores)
    texts = blank_failures(last.finished._replace(scores=scores), stop)
    return texts, ops.logical_not(is_open(last))


def best_continuations(log_probs: Tensor, next_log_probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's best (log-probability, parent beam, token), each (batch, beams)."""
    (batch, beams), count = ops.shape(log_probs), ops.shape(next_log_probs)[1]
    totals = ops.reshape(next_log_probs, (batch, beams, count)) + ops.expand_dims(log_probs, 2)
    # `top_k` is slow. So it first finds the few tokens that can win, by each one's best beam.
    count = smaller(beams, count)
    tokens = ops.cast(ops.top_k(ops.max(totals, axis=1), count)[1], "int32")
    by_beam = ops.broadcast_to(ops.expand_dims(tokens, 1), (batch, beams, count))
    rows = ops.reshape(totals, (batch * beams, ops.shape(totals)[2]))
    totals = pick(rows, ops.reshape(by_beam, (batch * beams, count)))
    best, indices = ops.top_k(ops.reshape(totals, (batch, beams * count)), beams)
    indices = ops.cast(indices, "int32")
    return best, indices // count, pick(tokens, indices % count)


def best_of(a: Texts, b: Texts) -> Texts:
    """The better half of two sets of hypotheses, best first."""
    both = Texts(*(ops.concatenate(pair, axis=1) for pair in zip(a, b, strict=True)))
    _, best = ops.top_k(both.scores, a.scores.shape[1])
    return Texts(*(pick(x, ops.cast(best, "int32"), axis=1) for x in both))
