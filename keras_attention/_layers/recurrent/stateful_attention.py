"""`StatefulAttention`: additive attention whose every step sees where the earlier ones looked."""

import dataclasses
import math
from typing import Any, NamedTuple

from keras import ops

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.request import Request
from keras_attention._backend.keras_private import sublayers
from keras_attention._backend.portable import per_key, project, select, softmax
from keras_attention._backend.tensors import Tensor, constant, dtype_of, widen
from keras_attention._base.layer import register
from keras_attention._base.memory import PreparedMemory
from keras_attention._base.seeds import next_seed
from keras_attention._core.attention import hide, mixed, plain
from keras_attention._core.dropout import Draws, fold_in
from keras_attention._core.heads import one_head
from keras_attention._core.masks import keep_rows
from keras_attention._core.problem import (
    QUERIES,
    WHOLE,
    Layout,
    Part,
    Problem,
    Score,
    modify,
    tensor,
)
from keras_attention._core.recomputation import recomputed
from keras_attention._core.scores import Additive
from keras_attention._core.substitution import Live, substituted
from keras_attention._hooks.tap import tappable
from keras_attention._layers.bahdanau import BahdanauAttention
from keras_attention._layers.recurrent.loop import by_step, recur, share_of_mean

State = tuple[Tensor, ...]


class AttentionStep(NamedTuple):
    """What `StatefulAttention.weigh` is given. Tensors are float32 or wider.

    Attributes:
        scores: (batch, keys), scaled and with any bias added. A hidden key has -inf.
        mask: (batch, keys), True where a key may be read.
        query: (batch, width).
        state: What `first_state`, or the last step, returned.
        training: Whether the call is for training.
        noise: (batch, keys). Standard normal in training, and else zeros.

    Examples:
        >>> class Sharp(ka.StatefulAttention):
        ...     def weigh(self, step):
        ...         return step.softmax(2 * step.scores), step.state
        >>> tuple(Sharp(4)(np.ones((2, 5, 3)), np.ones((2, 7, 8))).shape)
        (2, 5, 8)
    """

    scores: Tensor
    mask: Tensor
    query: Tensor
    state: State
    training: bool
    noise: Tensor

    def softmax(self, logits: Tensor | None = None) -> Tensor:
        """Over the keys that may be read, of `logits`, which are the scores by default."""
        return softmax(self.scores if logits is None else hide(logits, self.mask)[0])


@dataclasses.dataclass(frozen=True)
class Look(Part):
    """All that one step's weights depend on."""

    problem: Problem  # with no values, and with a query that has yet to be projected
    state: State = tensor(WHOLE)
    weights: tuple[Tensor, ...] = tensor(WHOLE)
    seed: Tensor | None = tensor(WHOLE)  # in training


@register
class StatefulAttention(BahdanauAttention):
    """Attention with a memory of your own: write `weigh`, and get all the rest.

        scores = vᵀ tanh(query·W + key·U + b + state_terms(state))
        weights, state = weigh(step)

    It takes its queries in order, alone or in an `AttentionRNN`. Whatever `weigh` returns, a hidden
    key gets a weight of 0, and a query that is padding, or may read nothing, keeps the state.

    Its arguments are those of `BahdanauAttention`, whose four weights come first. Unless
    `implementation` is `"plain"`, the backward pass runs each step again rather than keep its tanh.
    A subclass creates weights in `build(query_shape, value_shape, key_shape=None)`, which begins by
    calling the same method of this class.

    Examples:
        >>> class Restless(ka.StatefulAttention):
        ...     def weigh(self, step):
        ...         weights = step.softmax(step.scores - 5 * step.state[0])
        ...         return weights, (weights,)
        >>> tuple(Restless(4)(np.ones((2, 5, 3)), np.ones((2, 7, 8))).shape)
        (2, 5, 8)
    """

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        self._set_seed(self.seed, draws=True)

    def first_state(self, mask: Tensor) -> State:
        """A tuple of batch-first, floating-point tensors, for a memory's (batch, keys) mask.

        The mask is 1.0 where a key is real. By default: weights that are all on the first real key.
        """
        return (mask * ops.cast(ops.cumsum(mask, axis=1) < 1.5, mask.dtype),)

    def state_terms(self, state: State) -> Tensor | None:
        """What is added inside the tanh, (batch, keys, units). By default, nothing."""
        return None

    def weigh(self, step: AttentionStep) -> tuple[Any, ...]:
        """Returns `(weights, state)`. By default, the softmax, which is also the state.

        A third result, (batch,), is averaged over the real steps and added to the losses.
        """
        weights = step.softmax()
        return weights, (weights,)

    def add_kernel(self, name: str, shape: tuple[int, ...]) -> Any:
        """A weight with the layer's `kernel_initializer`, regularizer and constraint."""
        return self._options.add(self, name, shape)

    def get_initial_state(self, prepared: PreparedMemory) -> State:
        """The state before the first query."""
        mask = PreparedMemory.read(prepared).mask
        state = self.first_state(ops.cast(mask, self._score_dtype))
        if not isinstance(state, tuple | list):
            checks.refuse("first_state(mask)", "be a tuple of tensors", type(state))
        return tuple(ops.cast(x, self._score_dtype) for x in state)

    @tappable
    def attend(
        self,
        query: Tensor,
        prepared: PreparedMemory,
        *,
        state: State | None = None,
        return_attention_scores: bool = False,
        **options: Any,
    ) -> Any:
        """As any layer's. Given a `state`, it goes on from that, and returns the new one second."""
        request = Request(query, return_attention_scores=return_attention_scores, **options)
        return self._read(*self._against(request, prepared), state=state)

    def attend_step(
        self, query: Tensor, prepared: PreparedMemory, state: State, **options: Any
    ) -> tuple[Tensor, Tensor | None, State]:
        output, state, *weights = self.attend(query, prepared, state=state, **options)
        return output, (weights or [None])[0], state

    def _read(self, request: Request, memory: PreparedMemory, *args: Any, **options: Any) -> Any:
        if memory.mask is None:
            memory = memory._replace(mask=ops.ones_like(memory.key[:, 0, :, 0], "bool"))
        return super()._read(request, memory, asked=request, **options)

    def _attend(self, query: Tensor, memory: PreparedMemory, at: Tensor, **rules: Any) -> Any:
        request, given = rules["asked"], rules.get("state")
        state = self.get_initial_state(memory)
        if given is not None:
            inputs.check_states("state", given, [tuple(x.shape) for x in state])
            state = tuple(ops.convert_to_tensor(x, self._score_dtype) for x in given)
        score: Score = Additive(widen(self.score_vector))
        score = score if rules["scale"] is None else score.scaled(None, rules["scale"])[0]
        modifiers = tuple(rules["modifiers"])
        whole = Problem(one_head(widen(query)), *memory[:2], score, modifiers, rules["dropout"])
        real = inputs.read_sequence(request.query, request.query_mask, self.compute_dtype)[1]
        real = inputs.for_each_example(real, ops.shape(query)[0])
        mix, weights, state = self._in_order(whole, state, real, bool(request.training))
        return mix, one_head(weights), *([] if given is None else [state])

    def _in_order(self, whole: Problem, state: State, real: Tensor, training: bool) -> Any:
        """The mix and the weights, with no heads axis, and the last state."""
        batch, _, queries, _ = ops.shape(whole.query)
        shapes = (batch, whole.value.shape[-1]), (batch, ops.shape(whole.key)[2])
        specs = list(zip(shapes, (self.compute_dtype, self._score_dtype), strict=True))
        if whole.query.shape[2] == 0:
            empty = dataclasses.replace(whole, query=project(whole.query, self.query_kernel))
            return *(ops.squeeze(x, 1) for x in plain(empty)), state
        if whole.query.shape[2] == 1:
            state, outputs = self._step(whole, state, real, training)
            return *(ops.expand_dims(x, 1) for x in outputs), state

        def moves(x: Tensor, layout: Layout) -> bool:
            return QUERIES in layout and x.shape[2] != 1

        def step(state: State, query_offset: Tensor, query_mask: Tensor = None, **row: Any) -> Any:
            parts = iter(row.values())
            problem = whole.map(lambda x, layout: next(parts) if moves(x, layout) else x)
            return self._step(problem, state, query_mask, training)

        moving = [x for x, layout in whole.tensors() if moves(x, layout)]
        rows = {str(i): by_step(x, dtype_of(x), queries) for i, x in enumerate(moving)}
        generator = self.seed_generator if training else None
        state, outputs = recur(self, step, state, {**rows, "query_mask": real}, specs, generator)
        return *outputs, state

    def _step(
        self, problem: Problem, state: State, real: Tensor | None, training: bool
    ) -> tuple[State, list[Tensor]]:
        seed = fold_in(next_seed(self.seed_generator), 3) if training else None
        without_values = dataclasses.replace(problem, value=None, dropout=None)
        look = Look(without_values, state, Live(self.weights), seed)
        has_all_weights = all(part.built for part in sublayers(self))
        if self.implementation == "plain" or not has_all_weights:
            weights, *rest = self._look(look)
        else:
            weights, *rest = recomputed(self._look, look)
        for losses in rest[len(state) :]:
            self.add_loss(share_of_mean(losses, real))
        mix = mixed(per_key(weights), problem)
        return tuple(rest[: len(state)]), [ops.squeeze(mix, (1, 2)), weights]

    def _look(self, look: Look) -> list[Tensor]:
        """The weights, the new state, and any losses."""
        problem, old = look.problem, look.state
        with substituted(self, look.weights):
            terms = self.state_terms(old)
            key = problem.key if terms is None else problem.key + one_head(terms)
            scores = problem.score(project(problem.query, self.query_kernel), key)
            logits, allowed = modify(scores, problem.modifiers)
            allowed = ops.logical_and(allowed, ops.ones_like(scores, "bool"))
            logits, allowed, query = (
                ops.squeeze(x, (1, 2)) for x in (logits, allowed, problem.query)
            )
            logits, has_keys = hide(logits, allowed)
            noise = ops.zeros_like(logits)
            if look.seed is not None:
                uniform = Draws.of(look.seed, ops.shape(logits)).uniform()
                noise = ops.cast(math.sqrt(2) * ops.erfinv(2 * uniform - 1), dtype_of(logits))
            result = self.weigh(
                AttentionStep(logits, allowed, query, old, look.seed is not None, noise)
            )
        if not isinstance(result, tuple) or len(result) not in (2, 3):
            checks.refuse("weigh(step)", "be `(weights, state)`", type(result))
        weights, new, *losses = result
        inputs.check_states("weigh(step)[0]", [weights], [tuple(logits.shape)])
        inputs.check_states("weigh(step)[1]", new, [tuple(x.shape) for x in old])
        zero = constant(0.0, logits)
        return [
            select(allowed, ops.cast(weights, zero.dtype), zero),
            *(keep_rows(has_keys, *pair) for pair in zip(new, old, strict=True)),
            *(keep_rows(has_keys, x, ops.zeros_like(x)) for x in losses),
        ]
