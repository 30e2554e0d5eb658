"""`AttentionBase`: the call, the masks and the decoding methods that attention layers share."""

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
    """The base class of the attention layers. Subclass it to write your own attention.

        output = softmax(scale · score(query, key) + bias) · value

    There are two ways to subclass it:

    - To change only how a query is compared with a key, override `score`.
    - To write a mechanism with projections or heads, pass `num_heads` to this constructor. Then
      override any of `project_query`, `project_memory`, `score_heads`, `attend_heads` and
      `project_output`.

    Either way, your layer inherits masking, dropout, the key-value cache and attention in linear
    memory. It also works with `Generator` and `inspection.attention_maps`.

    If your layer has weights, create them in `build(query_shape, value_shape, key_shape=None)`. End
    that method with `super().build(query_shape, value_shape, key_shape)`.

    Args:
        scale: How scores are scaled. `True` divides them by the square root of the key width, and
            `False` leaves them unscaled. A positive number multiplies them. `"learned"` makes the
            factor a trainable weight.
        dropout: The fraction of the attention weights that is dropped in training.
        soft_cap: A number c that bounds the scores: each scaled score s becomes c·tanh(s/c).
        sliding_window: A number w. Each query then attends only to the keys that are at most w - 1
            positions away from it.
        position_bias: A `PositionBias` such as `ALiBi`, or a list of them. Each adds a bias to the
            scaled scores.
        implementation: `"plain"` builds the whole matrix of scores. `"tiled"` computes it in parts,
            so memory grows linearly with the length. `"auto"` chooses by the input's size. The last
            two need each score to depend only on its own query and key.
        seed: The random seed for dropout.
        num_heads: The number of query heads. If you pass it, the layer uses the five methods listed
            above in place of `score`. The value `"inputs"` lets the inputs have a heads axis of
            their own, (batch, heads, length, width).
        heads_axis: Whether the returned attention weights have a heads axis. `False` needs
            `num_heads=1`.
        uses_positions: Pass `True` if your projections use their `positions` argument. Calls may
            then pass `positions`, and a call with a query of shape (batch, width) must pass
            `query_offset`.
        use_sinks: Whether each head gets an attention sink: a learned logit that takes part in the
            softmax but has no value. A query's weights then sum to less than 1.
        **kwargs: Standard layer arguments, such as `name` and `dtype`.

    Attributes:
        position_bias: The `PositionBias`, or the list of them, that the layer was given. It is None
            if the layer has no position bias.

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
                f"{type(self).__name__} overrides `score`, but a layer with `num_heads` scores "
                "projected queries and keys, and never calls `score`. Override `score_heads` "
                "instead. Subclass `AttentionBase` without passing `num_heads` if you want to "
                "score the unprojected inputs."
            )

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        self._base_mechanism.build(self, query_shape, value_shape, key_shape or value_shape)

    # The methods that a subclass overrides.

    def score(self, query: Tensor, key: Tensor) -> Tensor:
        """Compares every query with every key. Override it to define your own score.

        Your override receives tensors that are float32 or wider, with zeros at padded positions.
        The layer applies the scale, biases and masks afterwards.

        A layer that passes `num_heads` must override `score_heads` instead. On such a layer, this
        method projects its arguments and returns their scores.

        Args:
            query: (batch, queries, width).
            key: (batch, keys, width).

        Returns:
            The unscaled scores, (batch, queries, keys). If the layer's attention weights have a
                heads axis, the shape is (batch, heads, queries, keys).
        """
        mechanism = self._base_mechanism
        if not mechanism.has_projections:
            raise NotImplementedError(
                f"{type(self).__name__} must define `score(self, query, key)`, which returns a "
                "tensor of shape (batch, queries, keys). To use `project_query`, `project_memory` "
                "and `score_heads` instead, pass `num_heads` to `AttentionBase.__init__`."
            )
        require_built(self, "score", query, key)
        query, key = (ops.convert_to_tensor(x, self.compute_dtype) for x in (query, key))
        scores = mechanism.scores_of(self, query, key)
        return scores if mechanism.expected.heads_of(query.shape) else ops.squeeze(scores, 1)

    def project_query(self, query: Tensor, positions: Tensor) -> Tensor:
        """Projects the queries into heads. The default splits the features evenly among the heads.

        Args:
            query: (batch, queries, width).
            positions: The queries' positions, in the form that a `Rotary` takes: int32, of shape
                (batch or 1, 1, queries, axes).

        Returns:
            The projected queries, (batch, heads, queries, head width).
        """
        return split_heads(query, self._base_mechanism.heads)

    def project_memory(
        self, key: Tensor, value: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Projects the keys and values into heads. The default splits the features among the heads.

        The cache and `prepare` store exactly what this method returns.

        Args:
            key: (batch, keys, width).
            value: (batch, keys, width).
            positions: The keys' positions: int32, of shape (batch or 1, 1, keys, axes).

        Returns:
            The pair `(keys, values)`, each of shape (batch, heads, keys, head width). They may have
                fewer heads than the queries; consecutive query heads then share one. Return None
                for the values if the keys also serve as values.
        """
        heads = self._base_mechanism.heads
        return split_heads(key, heads), split_heads(value, heads)

    @computed_by(lambda _: DotProduct())
    def score_heads(self, query: Tensor, key: Tensor) -> Tensor:
        """Compares the projected queries with the projected keys. The default is the dot product.

        Your override receives tensors that are float32 or wider, with the same number of heads.

        Args:
            query: (batch, heads, queries, head width).
            key: (batch, heads, keys, head width).

        Returns:
            The unscaled scores, (batch, heads, queries, keys).
        """
        return DotProduct()(query, key)

    def attend_heads(
        self, attend: Any, query: Tensor, key: Tensor, value: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Computes attention on the projected queries, keys and values.

        The default returns `attend(query, key, value)`. Override it to transform the tensors before
        or after that call. With `scale=True`, the scale comes from the width of the `query` that
        this method receives, even if you pass `attend` another width.

        Args:
            attend: A function of `(query, key, value)` that computes attention with this call's
                masks, scale and dropout. `attend.is_whole_call` is False if the keys come from a
                cache or from `prepare`.
            query: The result of `project_query`.
            key: The keys from `project_memory`.
            value: The values from `project_memory`, which may be None.

        Returns:
            The pair `(mix, weights)`. The mix is each head's weighted sum of the values,
                (batch, heads, queries, head width). The attention weights may be None if the caller
                did not ask for them.
        """
        return attend(query, key, value)

    def project_output(self, mix: Tensor, query: Tensor) -> Tensor:
        """Combines the heads into the layer's output. The default concatenates them.

        Args:
            mix: Each head's weighted sum of the values, (batch, heads, queries, head width).
            query: The unprojected query that `project_query` received, for example for a gate.

        Returns:
            The output, (batch, queries, width).
        """
        return mix if len(query.shape) == 4 else join_heads(mix)

    # The methods that a subclass inherits.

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
        """Computes attention: for each query, a weighted average of the values.

        A query that is padding, or whose keys are all masked, gets attention weights of zero.

        Args:
            query: (batch, queries, width), or (batch, width) for one decoder step. A query with a
                batch size of 1 is used for every example of `value`.
            value: (batch, keys, width).
            key: (batch, keys, width). The default is `value`.
            query_mask: (batch, queries), False at padding. The default is the Keras mask of
                `query`.
            value_mask: (batch, keys), False at padding. The default is the Keras mask of `value`.
            key_mask: (batch, keys), False at padding. The default is the Keras mask of `key`.
            attention_mask: True where a query may attend to a key. Its shape is
                (batch, queries, keys) or (batch, heads, queries, keys), and any axis may have size
                1.
            return_attention_scores: Whether to return the attention weights too.
            training: Whether to apply dropout.
            use_causal_mask: Whether to hide the keys that come after each query's position.
            attention_bias: Floats that are added to the scaled scores. A bias of -inf hides a key.
                The shape is (batch, heads, queries, keys), where any axis may have size 1. A layer
                with no heads also takes (batch, queries, keys).
            query_offset: The position of the first query among the keys: an integer, or one integer
                for each example. The default is 0. A query of shape (batch, width) needs it if a
                causal mask, a window, a position bias or rotary embedding applies.
            segment_ids: For packed sequences: integers of shape (batch, length). A query attends
                only to keys with the same id. For cross-attention, pass the pair
                `(query_ids, key_ids)`.
            positions: The positions for rotary embedding in self-attention, in place of 0, 1, 2 and
                so on: integers of shape (batch, length) or (batch, length, axes). Masks, windows
                and position biases ignore them.

        Returns:
            The output, (batch, queries, width). With `return_attention_scores=True`, the pair
                `(output, weights)`. The attention weights are taken before dropout. Their shape is
                (batch, queries, keys), or (batch, heads, queries, keys) if the layer has heads. For
                one decoder step, neither result has a queries axis.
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
        """Projects the keys and values once, so that many calls of `attend` can reuse them.

        A decoder uses this for the encoder's output, its memory, which is the same at every step.
        The layer must be built.

        Args:
            value: (batch, keys, width).
            key: (batch, keys, width). The default is `value`.
            mask: (batch, keys), False at padding. By default, the Keras masks of `value` and `key`
                apply.
            key_offset: The position of the first key, for rotary embedding. Use it to prepare a
                later part of a longer memory. The default is 0.
            positions: The position of every key, for rotary embedding: integers of shape
                (batch, keys) or (batch, keys, axes). They override `key_offset`.

        Returns:
            A `PreparedMemory` to pass to `attend`.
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
        """Computes attention over keys and values that `prepare` has already projected.

        `layer.attend(query, layer.prepare(value))` equals `layer(query, value)`.

        Args:
            query: (batch, queries, width), or (batch, width) for one decoder step.
            prepared: The result of this layer's `prepare`.
            query_mask: (batch, queries), False at padding. The default is the Keras mask of
                `query`.
            attention_mask: True where a query may attend to a key. See `call` for its shapes.
            return_attention_scores: Whether to return the attention weights too.
            training: Whether to apply dropout.
            use_causal_mask: Whether to hide the keys that come after each query's position.
            attention_bias: Floats that are added to the scaled scores. See `call` for its shapes.
            query_offset: The position of the first query among the keys: an integer, or one integer
                for each example.
            segment_ids: Integers of shape (batch, length), or the pair `(query_ids, key_ids)`. A
                query attends only to keys with the same id.
            positions: The position of every query, for rotary embedding.
            attention_fn: A function that replaces the attention between the projections, for this
                call only. It takes `(attend, queries, keys, values)` and returns `(mix, weights)`,
                as the method `attend_heads` does. Calling `attend(queries, keys, values)` inside it
                runs the layer's usual attention.

        Returns:
            The output, or the pair `(output, weights)` if `return_attention_scores` is true.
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
        """Returns the state to pass to the first `attend_step`.

        The state is an empty tuple, except in layers such as `StatefulAttention` that keep one.

        Args:
            prepared: The result of this layer's `prepare`.
        """
        return ()

    def attend_step(
        self, query: Tensor, prepared: PreparedMemory, state: tuple[Tensor, ...], **options: Any
    ) -> tuple[Tensor, Tensor | None, tuple[Tensor, ...]]:
        """Computes attention for one step of a recurrent decoder, and updates the layer's state.

        Args:
            query: (batch, width).
            prepared: The result of this layer's `prepare`.
            state: The state from `get_initial_state`, or from the previous step.
            **options: The keyword arguments of `attend`.

        Returns:
            The tuple `(output, weights, state)`. The attention weights may be None unless you pass
                `return_attention_scores=True`.
        """
        result = self.attend(query, prepared, **options)
        output, weights = result if options.get("return_attention_scores") else (result, None)
        return output, weights, state

    def init_cache(self, batch_size: Tensor, max_length: Tensor) -> KeyValueCache:
        """Creates an empty key-value cache for `step`. The layer must be built.

        Args:
            batch_size: The number of sequences.
            max_length: The number of positions that the cache holds for each sequence.

        Returns:
            A `KeyValueCache`.
        """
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
        """Computes causal self-attention for the next positions, using a key-value cache.

        Stepping past the cache's `max_length` raises an error. Code compiled with XLA cannot raise,
        so its output is NaN instead. A cache never fills if the layer has a `sliding_window` and
        `max_length` is at least that window.

        Args:
            x: The new positions: (batch, steps, width), or (batch, width) for a single one.
            cache: The cache from `init_cache`, or from the previous `step`. It is not modified.
            mask: (batch, steps), False at padding. The cache remembers the mask, so prompts of
                different lengths can share a batch if you pad them on the left.
            attention_bias: Floats that are added to the scaled scores, as in `call`. Its keys axis
                has one entry for each of the cache's `max_length` slots.
            training: Whether to apply dropout.
            return_attention_scores: Whether to return the attention weights too.
            segment_ids: For packed sequences: the ids of all the positions so far, including the
                new ones. The cache does not store ids.
            value: The values at the new positions. The default is `x`.
            key: The keys at the new positions. The default is `value`.
            value_mask: The padding mask of `value` and `key`. The default is `mask`.
            positions: The positions of the new steps only, for rotary embedding. By default they
                continue from the number of positions that the cache has seen.

        Returns:
            The pair `(output, cache)`, with the updated cache. With `return_attention_scores=True`,
                the tuple `(output, cache, weights)`. The weights' last axis has one entry for each
                slot of the cache.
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

    # The methods that Keras calls.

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
        """Returns the shape of the attention weights, for a query and a value of these shapes."""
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
        # These are saved only when set, because a subclass's constructor may not accept them.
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
        """Creates a layer from its config.

        A subclass may fix an option in its constructor, as in `super().__init__(num_heads=4)`. That
        option's entry in the config is then ignored.
        """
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
        # PyTorch stores sublayers outside `__dict__`, so a method would hide one of the same name.
        if (
            name in (*METHODS, "init_cache", "step")
            and on_torch()
            and isinstance(value, keras.Layer)
        ):
            object.__setattr__(self, name, value)


def output_spec(layer: Any, asked: QueryArguments, memory: MemoryArguments) -> Any:
    """The symbolic result of calling `layer` on `keras.Input`s."""
    shapes, dtype = (tuple(asked.query.shape), tuple(memory.value.shape)), layer.compute_dtype
    output = keras.KerasTensor(
        layer.compute_output_shape(*shapes), dtype, ragged=is_ragged(asked.query)
    )
    set_keras_mask(output, asked.query_mask)
    if not asked.return_attention_scores:
        return output
    return output, keras.KerasTensor(layer.compute_weights_shape(*shapes), wide_dtype(dtype))
