"""`StatefulAttention`: additive attention whose every step sees where the earlier ones looked."""

import dataclasses
import math
from typing import Any, NamedTuple, NoReturn

import keras
from keras import ops

from keras_attention._arguments import checks, inputs
from keras_attention._backend.keras_private import sublayers
from keras_attention._backend.portable import per_key, select, softmax
from keras_attention._backend.tensors import Tensor, dtype_of, wide_dtype, widen
from keras_attention._base.attend import Attend
from keras_attention._base.layer import register
from keras_attention._base.memory import PreparedMemory
from keras_attention._base.seeds import next_seed
from keras_attention._core.attention import attention, hide, mixed
from keras_attention._core.dropout import Draws, fold_in
from keras_attention._core.heads import one_head
from keras_attention._core.masks import all_of, keep_rows
from keras_attention._core.problem import (
    BY_QUERY,
    QUERIES,
    WHOLE,
    Part,
    Problem,
    TileAxes,
    modify,
    tensor,
)
from keras_attention._core.recomputation import recomputed
from keras_attention._core.substitution import CurrentWeights, substituted
from keras_attention._hooks.tap import tappable
from keras_attention._layers.bahdanau import BahdanauAttention
from keras_attention._layers.recurrent.loop import add_mean_loss, by_step, run_steps
from keras_attention._layers.recurrent.state_shapes import state_specs

State = tuple[Tensor, ...]


class AttentionStep(NamedTuple):
    """The inputs of one step, which `StatefulAttention.weigh` turns into attention weights.

    Its floating-point tensors are float32 or wider.

    Attributes:
        scores: The scores, (batch, keys), already scaled and with any bias added. A masked key has
            a score of -inf.
        mask: (batch, keys), True where the query may attend to a key.
        query: This step's query before its projection, (batch, width).
        state: The state from `first_state`, or from the previous step's `weigh`.
        training: Whether the layer runs in training mode.
        noise: Random numbers, (batch, keys). They are standard normal in training, and zeros
            otherwise. Use them in place of drawing your own.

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
        """Takes a softmax over the unmasked keys.

        Args:
            logits: (batch, keys). The default is this step's `scores`.

        Returns:
            The attention weights, (batch, keys).
        """
        return softmax(self.scores if logits is None else hide(logits, self.mask)[0])


@dataclasses.dataclass(frozen=True)
class StepInputs(Part):
    """All that one step's weights depend on."""

    problem: Problem
    query: Tensor = tensor(BY_QUERY)  # before its projection
    state: State = tensor(WHOLE)
    weights: tuple[Tensor, ...] = tensor(WHOLE)
    seed: Tensor | None = tensor(WHOLE)  # in training


@register
class StatefulAttention(BahdanauAttention):
    """The base class for additive attention that carries a state from one query to the next.

        scores = vᵀ tanh(query·W + key·U + b + state_terms(state))
        weights, state = weigh(step)

    Subclass it and override `weigh`. You may also override `first_state` and `state_terms`. The
    layer handles its queries one after another, whether you call it directly or use it in an
    `AttentionRNN`.

    The base class enforces the masks, whatever `weigh` returns. A masked key gets a weight of 0. A
    query that is padding, or whose keys are all masked, leaves the state unchanged.

    The layer has the weights of `BahdanauAttention`. To add more, override
    `build(query_shape, value_shape, key_shape=None)`. Call `super().build(...)` first, and then
    `add_kernel`.

    To save memory, the backward pass computes each step again, so `weigh` must not draw random
    numbers, update variables or add losses itself. `implementation="plain"` turns this off.

    Args:
        units: The width of the hidden layer, which is the tanh in the equation.
        **kwargs: The other arguments of `BahdanauAttention`, except `use_sinks`.

    Examples:
        >>> class Restless(ka.StatefulAttention):
        ...     def weigh(self, step):
        ...         weights = step.softmax(step.scores - 5 * step.state[0])
        ...         return weights, (weights,)
        >>> tuple(Restless(4)(np.ones((2, 5, 3)), np.ones((2, 7, 8))).shape)
        (2, 5, 8)
    """

    def __init__(self, units: int, **kwargs: Any) -> None:
        if kwargs.get("use_sinks"):
            checks.refuse(
                "use_sinks", "be left out, as `weigh` computes the attention weights", True
            )
        super().__init__(units, **kwargs)
        self.seed_generator = keras.random.SeedGenerator(self.seed)  # also for `step.noise`

    def first_state(self, mask: Tensor) -> State:
        """Creates the state for the first query. Override it to define your own state.

        The default state is one tensor of attention weights, all on the first unpadded key.

        Args:
            mask: The keys' padding mask as floats, (batch, keys): 0.0 at padding and 1.0 elsewhere.

        Returns:
            A tuple of floating-point tensors, each with the batch as its first axis.
        """
        return (mask * ops.cast(ops.cumsum(mask, axis=1) < 1.5, mask.dtype),)

    def state_terms(self, state: State) -> Tensor | None:
        """Computes the term that the state adds inside the tanh. The default adds nothing.

        Args:
            state: The state from `first_state`, or from the previous step's `weigh`.

        Returns:
            A tensor of shape (batch, keys, units), or None.
        """
        return None

    def weigh(self, step: AttentionStep) -> tuple[Any, ...]:
        """Turns one step's scores into attention weights, and computes the next state.

        The default takes the softmax of the scores, and uses those weights as the next state.

        Args:
            step: An `AttentionStep`, with the scores, the mask and the current state.

        Returns:
            The pair `(weights, state)`. The weights are (batch, keys), and the new state has the
                shapes of the old one. You may add a third item, a loss of shape (batch,). It is
                averaged over the unpadded steps and added to the layer's `losses`.
        """
        weights = step.softmax()
        return weights, (weights,)

    def add_kernel(self, name: str, shape: tuple[int, ...]) -> Any:
        """Adds a trainable weight that uses the layer's `kernel_*` options. Call it in `build`.

        Args:
            name: The name of the weight.
            shape: The shape of the weight.

        Returns:
            The new variable.
        """
        return self._options.add(self, name, shape)

    def get_initial_state(self, prepared: PreparedMemory) -> State:
        """Returns the state to pass to the first `attend_step`, as `first_state` defines it.

        Args:
            prepared: The result of this layer's `prepare`.
        """
        mask = PreparedMemory.read(prepared).mask
        state = self.first_state(ops.cast(mask, wide_dtype(self.compute_dtype)))
        if not isinstance(state, tuple | list):
            checks.refuse("first_state(mask)", "be a tuple of tensors", type(state))
        return tuple(ops.cast(x, wide_dtype(self.compute_dtype)) for x in state)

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
        """Computes attention for one query after another, over keys and values from `prepare`.

        Args:
            query: (batch, queries, width), or (batch, width) for one decoder step.
            prepared: The result of this layer's `prepare`.
            state: The state to continue from. By default, the layer starts from its initial state.
            return_attention_scores: Whether to return the attention weights too.
            **options: The other keyword arguments of `AttentionBase.attend`, except `attention_fn`.

        Returns:
            The output, or the pair `(output, weights)` if `return_attention_scores` is true. If you
                pass `state`, the new state follows the output, as `(output, state)` or
                `(output, state, weights)`.
        """
        dtype, last = wide_dtype(self.compute_dtype), state

        def query_by_query(attend: Attend, *projected: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal last
            if state is None:
                first = self.get_initial_state(prepared)
            else:
                inputs.check_states("state", state, [x for x, _ in state_specs(self, prepared)])
                first = tuple(ops.convert_to_tensor(x, dtype) for x in state)
            mask = inputs.mask_of(query, options.get("query_mask"))
            x, mask = inputs.read_query(query, mask, self.compute_dtype, ops.shape(projected[1])[0])
            whole = StepInputs(attend.problem(*projected), one_head(widen(x)), (), (), None)
            training = bool(options.get("training"))
            mix, weights, last = self._scan_queries(whole, first, mask, training)
            return one_head(mix), one_head(weights)

        result = super().attend(
            query,
            prepared,
            return_attention_scores=return_attention_scores,
            attention_fn=query_by_query,
            **options,
        )
        if state is None:
            return result
        return (result[0], last, result[1]) if return_attention_scores else (result, last)

    def attend_step(
        self, query: Tensor, prepared: PreparedMemory, state: State, **options: Any
    ) -> tuple[Tensor, Tensor | None, State]:
        output, state, *weights = self.attend(query, prepared, state=state, **options)
        return output, (weights or [None])[0], state

    def init_cache(self, batch_size: Tensor, max_length: Tensor) -> NoReturn:
        """Raises `NotImplementedError`, because this layer has no key-value cache. See `step`."""
        self.step(None, None)

    def step(self, x: Any, cache: Any, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises `NotImplementedError`, because this layer has no key-value cache.

        The state has an entry for each key, so all the keys must be known from the start. To decode
        step by step, use `prepare`, `get_initial_state` and `attend_step`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no key-value cache, because its state needs all the keys "
            "from the start. Use `prepare`, `get_initial_state` and then `attend_step`."
        )

    def _scan_queries(self, whole: StepInputs, state: State, real: Tensor, training: bool) -> Any:
        """The mix and the weights, with no heads axis, and the last state."""
        problem = whole.problem
        if problem.query.shape[2] == 0:
            return *(ops.squeeze(x, 1) for x in attention(problem)[:2]), state
        if problem.query.shape[2] == 1:
            state, outputs = self._one_step(whole, state, real, training)
            return *(ops.expand_dims(x, 1) for x in outputs), state

        def moves(x: Tensor, axes: TileAxes) -> bool:
            return QUERIES in axes and x.shape[2] != 1

        def step(state: State, query_offset: Tensor, query_mask: Tensor = None, **row: Any) -> Any:
            parts = iter(row.values())
            now = whole.map(lambda x, axes: next(parts) if moves(x, axes) else x)
            return self._one_step(now, state, query_mask, training)

        batch, _, queries, _ = ops.shape(problem.query)
        specs = [
            ((batch, problem.value.shape[-1]), self.compute_dtype),
            ((batch, ops.shape(problem.key)[2]), wide_dtype(self.compute_dtype)),
        ]
        moving = [x for x, axes in whole.tensors() if moves(x, axes)]
        rows = {str(i): by_step(x, dtype_of(x), queries) for i, x in enumerate(moving)}
        generator = self.seed_generator if training else None
        state, outputs = run_steps(
            self, step, state, {**rows, "query_mask": real}, specs, generator
        )
        return *outputs, state

    def _one_step(
        self, now: StepInputs, state: State, real: Tensor | None, training: bool
    ) -> tuple[State, list[Tensor]]:
        seed = fold_in(next_seed(self.seed_generator), 3) if training else None
        without_values = dataclasses.replace(now.problem, value=None, dropout=None)
        given = StepInputs(without_values, now.query, state, CurrentWeights(self.weights), seed)
        has_all_weights = all(part.built for part in sublayers(self))
        if self.implementation == "plain" or not has_all_weights:
            weights, *rest = self._weigh_step(given)
        else:
            weights, *rest = recomputed(self._weigh_step, given)
        for losses in rest[len(state) :]:
            add_mean_loss(self, losses, real)
        mix = mixed(per_key(weights), now.problem)
        return tuple(rest[: len(state)]), [ops.squeeze(mix, (1, 2)), weights]

    def _weigh_step(self, given: StepInputs) -> list[Tensor]:
        """The weights, the new state, and any losses."""
        problem, old = given.problem, given.state
        with substituted(self, given.weights):
            terms = self.state_terms(old)
            key = problem.key if terms is None else problem.key + one_head(terms)
            scores = problem.score(problem.query, key)
            logits, allowed = modify(scores, problem.modifiers)
            allowed = all_of(allowed, ops.ones_like(scores, "bool"))
            logits, allowed, query = (
                ops.squeeze(x, (1, 2)) for x in (logits, allowed, given.query)
            )
            logits, has_keys = hide(logits, allowed)
            noise = ops.zeros_like(logits)
            if given.seed is not None:
                uniform = Draws.of(given.seed, ops.shape(logits)).uniform()
                noise = ops.cast(math.sqrt(2) * ops.erfinv(2 * uniform - 1), dtype_of(logits))
            result = self.weigh(
                AttentionStep(logits, allowed, query, old, given.seed is not None, noise)
            )
        if not isinstance(result, tuple) or len(result) not in (2, 3):
            checks.refuse("weigh(step)", "be `(weights, state)`", type(result))
        weights, new, *losses = result
        inputs.check_states("weigh(step)[0]", [weights], [tuple(logits.shape)])
        inputs.check_states("weigh(step)[1]", new, [tuple(x.shape) for x in old])
        return [
            select(allowed, ops.cast(weights, dtype_of(logits))),
            *(keep_rows(has_keys, *pair) for pair in zip(new, old, strict=True)),
            *(keep_rows(has_keys, x, ops.zeros_like(x)) for x in losses),
        ]
