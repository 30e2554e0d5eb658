"""`AttentionBase`: the call, the masks and the step-by-step methods of every query-key layer."""

import re
from collections.abc import Callable
from typing import Any, Self

import keras
from keras import ops

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.request import MemoryArguments, QueryArguments, split_arguments
from keras_attention._backend.keras_private import set_keras_mask
from keras_attention._backend.modes import is_ragged, on_torch
from keras_attention._backend.tensors import (
    Shape,
    Tensor,
    dynamic_shape,
    static_shape,
    wide_dtype,
)
from keras_attention._base.cache import CacheView, KeyValueCache, empty_cache, nan_unless
from keras_attention._base.layer import Layer, require_built
from keras_attention._base.mechanism import METHODS, Mechanism
from keras_attention._base.memory import PreparedMemory
from keras_attention._base.own_score import computed_by
from keras_attention._base.scale import check_scale
from keras_attention._base.seeds import read_seed_option
from keras_attention._core.heads import join_heads, split_heads
from keras_attention._core.kernels import IMPLEMENTATIONS
from keras_attention._core.positions import positions as count_from_zero
from keras_attention._core.scores import DotProduct
from keras_attention._hooks.tap import tappable


class AttentionBase(Layer):
    """Attention of your own. Write the parts that differ, and get all the rest.

    For a new score, write `score`. For a whole mechanism, pass `num_heads` and write any of
    `project_query`, `project_memory`, `score_heads`, `attend_heads` and `project_output`. Masks,
    dropout, the tiled path, the cache, maps and `Generator` come with this class.

    A subclass with weights creates them in `build(query_shape, value_shape, key_shape=None)`,
    which ends by calling the same method of this class.

    Args:
        scale: `True` divides scores by the square root of the key width, `False` leaves them, a
            positive number multiplies them, and `"learned"` trains the factor.
        dropout: The share of weights that is dropped in training.
        soft_cap: If c, a scaled score s becomes c·tanh(s/c).
        sliding_window: If w, a query reads keys at most w - 1 positions from its own.
        position_bias: A `PositionBias`, or a list of them, which is added to the scaled scores.
        implementation: `"plain"`, or, if each score depends on its own query and key alone,
            `"tiled"` (linear memory) or `"auto"`.
        seed: Seeds dropout.
        num_heads: The number of query heads. Passing it turns the five methods on. With
            `"inputs"`, the inputs may bring their own: (batch, heads, length, width).
        heads_axis: With `num_heads=1`, `False` leaves that axis out of the returned weights.
        uses_positions: Set it if the projections read `positions`. A single step's query is then
            refused unless it comes with its `query_offset`.
        use_sinks: Gives each head a learned logit that joins the softmax and has no value.

    Examples:
        >>> class Nearest(ka.AttentionBase):
        ...     def score(self, query, key):
        ...         return -keras.ops.sum((query[:, :, None] - key[:, None]) ** 2, axis=-1)
        >>> tuple(Nearest()(np.ones((2, 5, 8)), np.ones((2, 7, 8))).shape)
        (2, 5, 8)
    """

    position_bias: Any = None

    def __init__(
        self,
        *,
        scale: bool | float | str = False,
        dropout: float = 0.0,
        soft_cap: float | None = None,
        sliding_window: int | None = None,
        position_bias: Any = None,
        implementation: str = "plain",
        seed: int | None = None,
        num_heads: int | str | None = None,
        heads_axis: bool = True,
        uses_positions: bool = False,
        use_sinks: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.scale = check_scale(scale)
        self.dropout = checks.rate("dropout", dropout)
        self.soft_cap = checks.optional_positive("soft_cap", soft_cap)
        self.sliding_window = checks.optional_integer("sliding_window", sliding_window)
        self.implementation = checks.choice("implementation", implementation, IMPLEMENTATIONS)
        self.seed, self.seed_generator = read_seed_option(seed, draws=self.dropout > 0)
        self._base_mechanism = mechanism = Mechanism(
            type(self),
            AttentionBase,
            num_heads,
            heads_axis,
            uses_positions,
            use_sinks,
            position_bias,
            implementation,
        )
        if mechanism.expected.heads:
            self.num_heads = mechanism.heads
        if (biases := mechanism.biases).layers:
            object.__setattr__(self, "position_bias", biases.as_given(biases.layers))
        if num_heads is not None and type(self).score is not AttentionBase.score:
            raise TypeError(
                f"{type(self).__name__} overrides `score`, but its scores come from projected "
                "queries and keys. Override `score_heads` instead. Subclass `AttentionBase`, "
                "without `num_heads`, for a `score` of the inputs themselves."
            )

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        self._base_mechanism.build(self, query_shape, value_shape, key_shape or value_shape)

    # What a subclass writes.

    def score(self, query: Tensor, key: Tensor) -> Tensor:
        """Scores (batch, queries, width) against (batch, keys, width): (batch, queries, keys).

        Both arrive as float32 or wider, with zeros at padded positions. Scaling comes afterwards.

        A layer that has passed `num_heads` does not override this. There it gives the scores of
        the layer's projections, with a heads axis if its weights have one.
        """
        mechanism = self._base_mechanism
        if not mechanism.has_projections:
            raise NotImplementedError(
                f"{type(self).__name__} must define `score(self, query, key)`, which returns a "
                "tensor of shape (batch, queries, keys). Or, to write `project_query` and its "
                "like, it must pass `num_heads` to `AttentionBase.__init__`."
            )
        require_built(self, "score", query, key)
        query, key = (ops.convert_to_tensor(x, self.compute_dtype) for x in (query, key))
        scores = mechanism.scores_of(self, query, key)
        return scores if mechanism.expected.heads_of(query.shape) else ops.squeeze(scores, 1)

    def project_query(self, query: Tensor, positions: Tensor) -> Tensor:
        """From (batch, queries, width) to (batch, heads, queries, a head's width).

        `positions` is int32, (batch or 1, 1, queries, axes), as a `Rotary` takes it. By default,
        the query's features are divided among the heads.
        """
        return split_heads(query, self._base_mechanism.heads)

    def project_memory(
        self, key: Tensor, value: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The keys and the values, each (batch, heads, keys, width), as the cache will hold them.

        They may have fewer heads than the queries, each shared by consecutive query heads. Values
        of None mean that the keys serve as values. By default, features are divided among heads.
        """
        heads = self._base_mechanism.heads
        return split_heads(key, heads), split_heads(value, heads)

    @computed_by(lambda _: DotProduct())
    def score_heads(self, query: Tensor, key: Tensor) -> Tensor:
        """Scores projected queries against projected keys: (batch, heads, queries, keys).

        Both arrive as float32 or wider, with the same number of heads. By default, the dot product.
        """
        return DotProduct()(query, key)

    def attend_heads(
        self, attend: Any, query: Tensor, key: Tensor, value: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The step between the projections: returns each head's mix, and the weights.

        By default it is `attend(query, key, value)`, which applies this call's masks, scale and
        dropout. Override it to change what goes in or comes out. `attend.is_whole_call` is False
        where the keys come from a cache or from `prepare`. `scale=True` goes by the width of
        `query` as it arrives here.
        """
        return attend(query, key, value)

    def project_output(self, mix: Tensor, query: Tensor) -> Tensor:
        """From each head's mix, (batch, heads, queries, width), to (batch, queries, width).

        `query` is what `project_query` was given. By default, the heads are put side by side.
        """
        return mix if len(query.shape) == 4 else join_heads(mix)

    # What it gets.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and "value" not in kwargs:
            raise ValueError(
                "`query` and `value` must be separate arguments: `layer(query, value)`, or "
                "`layer(x, x)` for self-attention. Received: one argument, of type "
                f"{type(args[0]).__name__}"
            )
        return super().__call__(*args, **kwargs)

    @tappable
    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        query_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
        attention_bias: Tensor | None = None,
        query_offset: Tensor | None = None,
        segment_ids: Any = None,
        positions: Tensor | None = None,
    ) -> Any:
        """For each query, a weighted average of the values.

        A mask is True where a position may be read. A query that is padding, or that may read
        nothing, gets weights of zero.

        Args:
            query: (batch, queries, width), or (batch, width) for one step. A batch of 1 serves
                every example of `value`.
            value: (batch, keys, width).
            key: (batch, keys, width); `value` by default.
            query_mask: (batch, queries). Keras fills in this and the next two from the inputs'.
            value_mask: (batch, keys).
            key_mask: (batch, keys).
            attention_mask: (batch, queries, keys) or (batch, heads, queries, keys), where any
                axis may be 1.
            return_attention_scores: Whether the weights, before dropout, follow the output.
            training: Turns dropout on.
            use_causal_mask: Whether a query reads only keys up to its own position.
            attention_bias: Added to the scaled scores, and shaped as `attention_mask` is. A bias
                of -inf hides a key.
            query_offset: The first query's position: an integer, or one for each example.
            segment_ids: Integers, (batch, length), or a pair of those for queries and for keys. A
                query reads only keys of its own id.
            positions: Integers, (batch, length) or (batch, length, axes). In self-attention they
                replace the count from 0 in the rotary angles, and nowhere else.

        Returns:
            The output, of the query's rank, and if asked for the weights: (batch, queries, keys),
            with heads after batch if the layer has any.
        """
        mechanism, methods = self._base_mechanism, self._base_mechanism.methods

        # Read the arguments.
        asked = QueryArguments(
            query,
            query_mask=query_mask,
            attention_mask=attention_mask,
            attention_bias=attention_bias,
            query_offset=query_offset,
            segment_ids=segment_ids,
            use_causal_mask=use_causal_mask,
            return_attention_scores=return_attention_scores,
            training=training,
            positions=positions,
        )
        memory = MemoryArguments(value, key, value_mask, key_mask)
        mechanism.expected.check_call(asked, memory, mechanism.is_positional(self))
        key, value, key_mask = memory.read(self.compute_dtype)
        attend = mechanism.read(self, asked, key, key_mask)._replace(is_whole_call=True)
        keys_at = count_from_zero(dynamic_shape(key)[-2]) if positions is None else attend.positions

        # Project, attend, project.
        queries = methods.project_query(self, attend.query, attend.positions)
        keys, values = methods.project_memory(self, key, value, keys_at)
        mix, weights = attend(queries, keys, values)
        output = methods.project_output(self, mix, attend.query)
        return mechanism.result(self, asked, attend, output, weights)

    def prepare(
        self,
        value: Tensor,
        key: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        key_offset: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> PreparedMemory:
        """Projects a memory once, for any number of calls of `attend`.

        `key_offset` is the first key's position, for a part that is to join a longer memory.
        `positions` are the keys' own, as in a call, and replace that count.
        """
        require_built(self, "prepare", value, key, mask, positions)
        mechanism = self._base_mechanism
        shape = mechanism.expected.check_memory(MemoryArguments(value, key))
        inputs.check_padding_mask("mask", mask, shape)
        mechanism.expected.check_positions(positions, shape)
        given = MemoryArguments(value, key, inputs.mask_of(value, mask), inputs.mask_of(key, mask))
        return mechanism.prepare(self, given, key_offset, given_positions=positions)

    @tappable
    def attend(
        self,
        query: Tensor,
        prepared: PreparedMemory,
        *,
        query_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
        attention_bias: Tensor | None = None,
        query_offset: Tensor | None = None,
        segment_ids: Any = None,
        positions: Tensor | None = None,
        attention_fn: Callable[..., tuple[Tensor, Tensor]] | None = None,
    ) -> Any:
        """Equals a full call on the memory that `prepare` was given. `positions` are the queries'.

        `attention_fn(attend, queries, keys, values)` replaces the step between the projections,
        and returns `(mix, weights)`. `attend(queries, keys, values)` is that step itself, with this
        call's masks, scale and dropout.
        """
        require_built(self, "attend", query, query_mask, attention_mask, attention_bias, prepared)
        mechanism, memory = self._base_mechanism, PreparedMemory.read(prepared)
        asked = QueryArguments(
            query,
            query_mask=inputs.mask_of(query, query_mask),
            attention_mask=attention_mask,
            attention_bias=attention_bias,
            query_offset=query_offset,
            segment_ids=segment_ids,
            use_causal_mask=use_causal_mask,
            return_attention_scores=return_attention_scores,
            training=training,
            positions=positions,
        )
        mechanism.layout(self).check("prepared", "prepare", memory)
        mechanism.expected.check_queries(
            asked, tuple(memory.mask.shape), mechanism.is_positional(self)
        )
        return mechanism.attend(self, asked, memory, attention_fn=attention_fn)

    def get_initial_state(self, prepared: PreparedMemory) -> tuple[Tensor, ...]:
        """What a decoder carries from one `attend_step` to the next: here, nothing."""
        return ()

    def attend_step(
        self, query: Tensor, prepared: PreparedMemory, state: tuple[Tensor, ...], **options: Any
    ) -> tuple[Tensor, Tensor | None, tuple[Tensor, ...]]:
        """One step of a decoder: returns `(output, weights, state)`.

        `query` is (batch, width), and `options` are those of `attend`. The weights may be None,
        unless `return_attention_scores` is true.
        """
        result = self.attend(query, prepared, **options)
        output, weights = result if options.get("return_attention_scores") else (result, None)
        return output, weights, state

    def init_cache(self, batch_size: Tensor, max_length: Tensor) -> KeyValueCache:
        """An empty cache for `step`, with room for `max_length` positions in each row."""
        require_built(self, "init_cache", batch_size, max_length)
        layout = self._base_mechanism.layout(self)
        return empty_cache(
            layout._replace(heads=layout.heads or self._base_mechanism.input_heads),
            checks.integer_or_tensor("batch_size", batch_size, minimum=0),
            checks.integer_or_tensor("max_length", max_length),
        )

    @tappable
    def step(
        self,
        x: Tensor,
        cache: KeyValueCache,
        mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        *,
        training: bool | None = None,
        return_attention_scores: bool = False,
        segment_ids: Any = None,
        value: Tensor | None = None,
        key: Tensor | None = None,
        value_mask: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Any, ...]:
        """Causal self-attention for the next positions: returns `(output, cache)`.

        Running past `max_length` raises. XLA cannot raise, so there the output is NaN. A cache
        that is at least as long as the `sliding_window` never fills.

        Args:
            x: (batch, steps, width), or (batch, width) for one step.
            cache: From `init_cache`, or from the last `step`.
            mask: (batch, steps). The cache remembers it, so prompts of different lengths can share
                a batch when they are padded on the left.
            attention_bias: As in a call, with one key for each of the cache's slots.
            training: Turns dropout on.
            return_attention_scores: Whether the weights come last, with one key for each slot.
            segment_ids: Those of the whole sequence, at least up to these positions.
            value: The values of the same positions, if they are not `x`.
            key: Their keys, if they are not the values.
            value_mask: The mask of those two, if it is not `mask`.
            positions: Those of these steps alone, as in a call. By default they count on from the
                number of steps that the cache has taken.
        """
        require_built(self, "step", x, cache, mask, attention_bias, segment_ids, value, key)
        mechanism, cache = self._base_mechanism, KeyValueCache.read(cache)
        mask = inputs.mask_of(x, mask)
        asked = QueryArguments(
            x,
            query_mask=mask,
            attention_bias=attention_bias,
            query_offset=cache.index,
            use_causal_mask=True,
            return_attention_scores=return_attention_scores,
            training=training,
            positions=positions,
        )
        new = MemoryArguments(
            x if value is None else value, key, mask if value_mask is None else value_mask
        )
        mechanism.layout(self).check("cache", "init_cache", cache)
        mechanism.expected.check_step(asked, new, tuple(cache.mask.shape))

        added = mechanism.prepare(self, new, cache.index, False, given_positions=positions)
        view = CacheView(cache, added, self.sliding_window)
        asked = asked._replace(
            attention_bias=view.by_key(attention_bias), segment_ids=view.segments(segment_ids)
        )
        result = mechanism.attend(self, asked, view.memory, view.positions)
        output, *weights = result if return_attention_scores else (result,)
        return nan_unless(view.fits, output), view.after, *map(view.by_slot, weights)

    # What Keras asks for.

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None
    ) -> Shape:
        mechanism, last_axes = self._base_mechanism, tuple(value_shape[-1:])
        if mechanism.expected.heads or mechanism.changes_width():
            if not self.built:
                self.build(query_shape, value_shape, key_shape)
            last_axes = mechanism.layout(self).output_axes
        return (inputs.output_batch(query_shape, value_shape), *query_shape[1:-1], *last_axes)

    def compute_weights_shape(self, query_shape: Shape, value_shape: Shape) -> Shape:
        """The shape of what `return_attention_scores=True` adds."""
        expected = self._base_mechanism.expected
        heads = (expected.heads,) if expected.heads else ()
        batch = inputs.output_batch(query_shape, value_shape)
        return (batch, *heads, *query_shape[1:-1], expected.as_sequence(value_shape)[1])

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        mechanism, (asked, memory) = self._base_mechanism, split_arguments(self.call, args, kwargs)
        mechanism.expected.check_call(asked, memory, mechanism.is_positional(self))
        has_heads = len(static_shape(asked.query)) == 4
        return output_spec(self, asked._replace(query_mask=None) if has_heads else asked, memory)

    def get_config(self) -> dict[str, Any]:
        mechanism = self._base_mechanism
        config = {"scale": self.scale, "dropout": self.dropout, "seed": self.seed}
        # Not every subclass takes these, and one that does not must not be handed them.
        optional = {
            "soft_cap": self.soft_cap,
            "sliding_window": self.sliding_window,
            "position_bias": mechanism.biases.get_config(),
            "use_sinks": mechanism.use_sinks or None,
            "implementation": self.implementation if mechanism.may_tile else None,
        }
        config |= {name: value for name, value in optional.items() if value is not None}
        if mechanism.is_custom:
            config |= mechanism.options
        return {**super().get_config(), **config}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Leaves out any option that a subclass fixes, as in `super().__init__(num_heads=4)`."""
        while True:
            try:
                return super().from_config(config)
            except TypeError as error:
                fixed = re.search(r"multiple values for keyword argument '(\w+)'", str(error))
                if not fixed or fixed[1] not in config:
                    raise
                config = {name: x for name, x in config.items() if name != fixed[1]}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # PyTorch keeps sublayers apart, where a method of this class would hide one of its name.
        if (
            name in (*METHODS, "init_cache", "step")
            and on_torch()
            and isinstance(value, keras.Layer)
        ):
            object.__setattr__(self, name, value)


def output_spec(layer: Any, asked: QueryArguments, memory: MemoryArguments) -> Any:
    """The result of a call on `keras.Input`s."""
    shapes, dtype = (tuple(asked.query.shape), tuple(memory.value.shape)), layer.compute_dtype
    output = keras.KerasTensor(
        layer.compute_output_shape(*shapes), dtype, ragged=is_ragged(asked.query)
    )
    set_keras_mask(output, asked.query_mask)
    if not asked.return_attention_scores:
        return output
    return output, keras.KerasTensor(layer.compute_weights_shape(*shapes), wide_dtype(dtype))
