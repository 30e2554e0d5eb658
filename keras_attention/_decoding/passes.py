"""The two ways to generate from a model: by its derived step, checked, and by running it again."""

import math
from typing import Any, NamedTuple

from keras import ops

from keras_attention._core.tensors import Nest, Tensor, widen
from keras_attention._decoding.beam import Width, follow_beams
from keras_attention._decoding.common import Goal, SearchResult, blank_failures, loop, of_tokens
from keras_attention._decoding.derived.model import Model
from keras_attention._decoding.derived.roles import put
from keras_attention._decoding.derived.sites import listening
from keras_attention._decoding.derived.trial import Findings
from keras_attention._decoding.greedy import follow_one
from keras_attention._decoding.prompts import Prompts, places
from keras_attention._decoding.rules import TextRules
from keras_attention._decoding.sampling import Sampling
from keras_attention._layers.cache import pick


class Job(NamedTuple):
    """One call's tensors."""

    others: list[Tensor]  # the model's inputs but the tokens
    prompts: Prompts
    limit: Tensor
    seed: Tensor


class Room(NamedTuple):
    """One call's sizes. Under XLA they are known, and may be larger than it needs."""

    capacity: Tensor  # positions
    new_tokens: Tensor
    is_static: bool = True  # then no size may depend on a tensor's values


class Passes(NamedTuple):
    model: Model
    findings: Findings
    ends: tuple[int, ...]
    pad_id: int | None
    width: Width
    rules: TextRules
    sampling: Sampling

    @property
    def vocabulary(self) -> int:
        return self.findings.input_ids or self.findings.output_ids

    @property
    def filler(self) -> int:
        """For positions that are still to come. Not padding, of which a model may take note."""
        return int(self.pad_id != 1 and self.vocabulary > 1)

    def logits(self, result: Nest) -> Tensor:
        output = widen(self.model.logits_of(result))
        return ops.log(output) if self.findings.gives_probabilities else output

    def whole(self, others: list[Any], tokens: Tensor) -> Tensor:
        with listening():
            return self.logits(self.model(others, tokens))

    def at_last_position(self, length: int) -> Tensor:
        """The logits of a made-up step there, without the work of those before it."""
        plan, others = self.findings.plan, self.findings.other_inputs
        tokens = ops.full((1, length if plan.needs_whole_length else 1), self.filler, "int32")
        kept = plan.start(lambda: self.model(others, tokens), ops.zeros((1,), "int32"), length)
        position = ops.full((1,), length - 1, "int32")
        return self.logits(plan.step(lambda: self.model(others, tokens[:, :1]), kept, position)[0])

    def derived(self, job: Job, room: Room) -> tuple[SearchResult, Tensor]:
        """The result, and whether one whole pass over it gives the same scores."""
        plan, prompts = self.findings.plan, job.prompts
        tokens = prompts.tokens
        if plan.needs_whole_length or self.findings.fixed_length:
            tokens = prompts.resized(room.capacity, self.filler)
        kept = plan.start(
            lambda: self.model(job.others, tokens), prompts.lengths - 1, room.capacity
        )

        def next_logits(
            ids: Tensor, _: Tensor, position: Tensor, states: Nest, constants: Nest
        ) -> Any:
            others, rows = constants
            now = {n: x._replace(state=states[n], rows=rows[n]) for n, x in kept.items()}
            column = ops.expand_dims(ids, 1)
            result, states = plan.step(lambda: self.model(others, column), now, position)
            return self.logits(result)[:, 0], states

        states, rows = ({n: x[i] for n, x in kept.items()} for i in range(2))
        result = self._search(next_logits, states, (job.others, rows), job, room)
        return result, self._is_confirmed(result, job, room)

    def again(self, job: Job, room: Room, *, alone: bool) -> SearchResult:
        """The whole model for every token: on each row `alone`, or on rows that are filled up."""
        length = self.model.length or self.findings.fixed_length
        padding = self.pad_id if self.pad_id in range(self.vocabulary) else self.filler

        def filled(_: Tensor, tokens: Tensor, position: Tensor, state: Nest, others: Nest) -> Any:
            position = ops.expand_dims(position, 1)
            at = places(length or room.capacity)
            tokens = ops.where(at <= position, pick(tokens, ops.minimum(at, position)), padding)
            return pick(self.whole(others, tokens), position, 1)[:, 0], state

        def row_by_row(
            ids: Tensor, tokens: Tensor, position: Tensor, state: Nest, others: Nest
        ) -> Any:
            def one_row(carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
                i, found = carry
                row = ops.reshape(i, (1,))
                own = [ops.take(x, row, axis=0) for x in others]
                logits = self.whole(own, ops.take(tokens, row, axis=0)[:, : position[i] + 1])[:, -1]
                is_own = ops.equal(ops.transpose(places(batch)), i)
                return i + 1, ops.where(is_own, ops.cast(logits, "float32"), found)

            batch = ops.shape(ids)[0]
            start = ops.zeros((), "int32"), ops.zeros((batch, self.findings.output_ids), "float32")
            return loop(lambda carry: carry[0] < batch, one_row, start)[1], state

        return self._search(
            row_by_row if alone and not length else filled, None, job.others, job, room
        )

    def _search(
        self, next_logits: Any, state: Nest, constants: Nest, job: Job, room: Room
    ) -> SearchResult:
        goal, last = Goal(self.ends, job.limit, room.new_tokens), job.prompts.lengths - 1

        def step(ids: Tensor, state: Nest, constants: Nest) -> tuple[Tensor, Nest]:
            tokens, before, inner = state
            position = ops.minimum(before + 1, room.capacity - 1)
            tokens = put(tokens, ops.expand_dims(ids, 1), 1, position)
            logits, inner = next_logits(ids, tokens, position, inner, constants)
            return logits, (tokens, position, inner)

        def rules(scores: Tensor, state: Nest, made: Tensor) -> Tensor:
            tokens, position, _ = state
            return self.sampling(self.rules(scores, tokens, position, made, goal), job.seed, made)

        state = job.prompts.resized(room.capacity, self.filler), last - 1, state
        start = pick(job.prompts.tokens, ops.expand_dims(last, 1))[:, 0]
        if self.width.beams == 1:
            result = follow_one(step, state, start, goal, constants, rules)
        else:
            beams = follow_beams(step, state, start, goal, constants, self.width, rules)
            result = SearchResult(*(x[:, 0] for x in beams))
        scores = ops.where(job.prompts.usable, result.scores, math.nan)
        return blank_failures(result._replace(scores=scores), goal)

    def _is_confirmed(self, result: SearchResult, job: Job, room: Room) -> Tensor:
        """No trial can show all that a model does, but this sees the very tokens and weights."""
        prompts, length = job.prompts, room.capacity
        if not room.is_static and not self.findings.fixed_length:
            length = ops.maximum(ops.max(prompts.lengths + result.lengths, initial=0) - 1, 1)
        text = prompts.followed_by(result.ids, result.lengths, length + 1, self.filler)
        given, made = text[:, :-1], text[:, 1:]
        log_probs = ops.log_softmax(self.whole(job.others, given), axis=-1)
        gains = of_tokens(
            ops.cast(log_probs, "float32"), ops.minimum(made, self.findings.output_ids - 1)
        )
        if self.width.beams > 1 and self.rules.repetition_penalty != 1:
            earlier = places(length) <= ops.transpose(places(length))
            same = ops.equal(ops.expand_dims(made, 2), ops.expand_dims(given, 1))
            gains = self.rules.penalize(gains, ops.any(ops.logical_and(same, earlier), axis=2))
        count = places(length) - ops.expand_dims(prompts.lengths - 1, 1)
        is_new = ops.logical_and(count >= 0, count < ops.expand_dims(result.lengths, 1))
        expected = ops.sum(ops.where(is_new, gains, 0.0), axis=1)
        found = result.scores * (self.width.divisor(result.lengths) if self.width.beams > 1 else 1)
        slack = 2 * self.model.rounding * ops.sqrt(ops.cast(result.lengths, "float32"))
        agrees = ops.abs(found - expected) <= slack + 1e-5 * ops.abs(expected)
        return ops.all(ops.logical_or(agrees, ops.logical_not(prompts.usable)))
