"""`AttentionBase`: the call, the masks and the step-by-step methods of every query-key layer."""

import inspect
from typing import Any

import keras
from keras import ops

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.request import Request, Source
from keras_attention._arguments.segments import read_segments
from keras_attention._backend.keras_private import set_keras_mask, sublayers
from keras_attention._backend.modes import is_ragged
from keras_attention._backend.portable import per_key, per_query
from keras_attention._backend.tensors import Shape, Tensor, shape_of
from keras_attention._base.held_biases import HeldBiases
from keras_attention._base.layer import Layer
from keras_attention._base.memory import MemoryLayout, PreparedMemory
from keras_attention._base.probes import check_score_can_be_tiled
from keras_attention._base.scale import LearnedScale, check_scale
from keras_attention._core.attention import IMPLEMENTATIONS, attention
from keras_attention._core.heads import one_head, turn
from keras_attention._core.masks import all_of, clear_padding
from keras_attention._core.modifiers import Band, Bias, Mask, SoftCap
from keras_attention._core.positions import positions
from keras_attention._core.problem import Modifier
from keras_attention._core.scores import OwnScore
from keras_attention._core.substitution import Live
from keras_attention._hooks.tap import tappable


class AttentionBase(Layer):
    """Attention with a score of your own: write `score`, and get all the rest.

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

    Examples:
        >>> class Nearest(ka.AttentionBase):
        ...     def score(self, query, key):
        ...         return -keras.ops.sum((query[:, :, None] - key[:, None]) ** 2, axis=-1)
        >>> tuple(Nearest()(np.ones((2, 5, 8)), np.ones((2, 7, 8))).shape)
        (2, 5, 8)
    """

    _heads: int | None = None  # None if the weights have no heads axis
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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.scale = check_scale(scale)
        self.dropout = checks.rate("dropout", dropout)
        self.soft_cap = checks.optional_positive("soft_cap", soft_cap)
        self.sliding_window = checks.optional_integer("sliding_window", sliding_window)
        self._held_biases = biases = HeldBiases(position_bias)
        if biases.layers:
            object.__setattr__(self, "position_bias", biases.as_given(biases.layers))
        self.implementation = checks.choice("implementation", implementation, IMPLEMENTATIONS)
        self._set_seed(seed, draws=self.dropout > 0)
        self._widths: tuple[Any, ...] = (None, None, None)
        mechanism: Any = next(cls for cls in type(self).__mro__ if "_attend" in vars(cls))
        self._has_own_score = mechanism is AttentionBase
        # Decided now, as a subclass may have another use for the public attribute.
        self._may_tile = implementation != "plain" or not self._has_own_score
        if not self._has_own_score and type(self).score is not mechanism.score:
            raise TypeError(
                f"{type(self).__name__} overrides `score`, which {mechanism.__name__} computes "
                "from keys that it has projected beforehand. Subclass `AttentionBase` for a score "
                "of your own."
            )

    def score(self, query: Tensor, key: Tensor) -> Tensor:
        """Scores (batch, queries, width) against (batch, keys, width): (batch, queries, keys).

        Both arrive as float32 or wider, with zeros at padded positions. Scaling comes afterwards.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define `score(self, query, key)`, which returns a "
            "tensor of shape (batch, queries, keys)."
        )

    # A mechanism is these two halves. Between its projections, tensors have a heads axis.

    def _keys_and_values(self, key: Tensor, value: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """What can be computed without a query. `offset` is the first key's position, or None."""
        return one_head(key), one_head(value)

    def _attend(
        self, query: Tensor, memory: PreparedMemory, at: Tensor, **rules: Any
    ) -> tuple[Any, ...]:
        """The output and the weights of queries at the positions `at`."""
        score = OwnScore(Live(self.weights), None, self)
        mix, weights = attention(one_head(query), memory.key, memory.value, score=score, **rules)
        return ops.squeeze(mix, 1), weights

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        query_width, _, key_width = self._read_widths(query_shape, value_shape, key_shape)
        if self._has_own_score and any(not layer.built for layer in sublayers(self)):
            # A user's `score` may call layers of its own, which must have weights before loading.
            self.score(*(ops.ones((1, 1, n), self._score_dtype) for n in (query_width, key_width)))
        if self._has_own_score and self._may_tile:
            check_score_can_be_tiled(self, query_width, key_width)
        self._freeze_parts()
        self._held_biases.attach(self, self._heads_for(query_shape) or 1)
        if self.scale == "learned":
            start = self._layout.key_width**-0.5
            self.learned_scale = LearnedScale(
                start, trainable=self.trainable, dtype=self.dtype_policy, name="learned_scale"
            )
            self.learned_scale.build()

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

        Returns:
            The output, of the query's rank, and if asked for the weights: (batch, queries, keys),
            with heads after batch if the layer has any.
        """
        return self._respond(Request.among(locals()), Source(value, key, value_mask, key_mask))

    def prepare(
        self,
        value: Tensor,
        key: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        key_offset: Tensor | None = None,
    ) -> PreparedMemory:
        """Projects a memory once, for any number of calls of `attend`.

        `key_offset` is the first key's position, for a part that is to join a longer memory.
        """
        self._require_built("prepare", value, key, mask)
        value_shape, key_shape = map(self._as_sequence, Source(value, key).shapes)
        self._check_memory(value_shape, key_shape)
        inputs.check_padding_mask("mask", mask, value_shape)
        masks = inputs.mask_of(value, mask), inputs.mask_of(key, mask)
        if key_offset is not None:
            keys = ops.shape(value)[-2]
            key_offset = inputs.read_offset(key_offset, keys, "key_offset")
        memory = self._remember(Source(value, key, *masks), key_offset)
        if memory.mask is not None:
            return memory
        batch, _, keys, _ = shape_of(memory.key)
        return memory._replace(mask=ops.ones((batch, keys), "bool"))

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
    ) -> Any:
        """Equals a full call on the memory that `prepare` was given."""
        return self._read(*self._against(Request.among(locals()), prepared))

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

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None
    ) -> Shape:
        return (inputs.output_batch(query_shape, value_shape), *query_shape[1:-1], value_shape[-1])

    def compute_weights_shape(self, query_shape: Shape, value_shape: Shape) -> Shape:
        """The shape of what `return_attention_scores=True` adds."""
        heads = (self._heads,) if self._heads else ()
        batch = inputs.output_batch(query_shape, value_shape)
        return (batch, *heads, *query_shape[1:-1], self._as_sequence(value_shape)[1])

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(inspect.signature(self.call).parameters, args, strict=False), **kwargs)
        request, source = Request.among(given), Source(*map(given.get, Source._fields))
        self._check_call(request, source)
        shapes = tuple(request.query.shape), tuple(source.value.shape)
        output = keras.KerasTensor(
            self.compute_output_shape(*shapes), self.compute_dtype, ragged=is_ragged(request.query)
        )
        if self._marks_output(request):
            set_keras_mask(output, request.query_mask)
        if not request.return_attention_scores:
            return output
        return output, keras.KerasTensor(self.compute_weights_shape(*shapes), self._score_dtype)

    def get_config(self) -> dict[str, Any]:
        config = {"scale": self.scale, "dropout": self.dropout, "seed": self.seed}
        # Not every subclass takes these, and one that does not must not be handed them.
        optional = {
            "soft_cap": self.soft_cap,
            "sliding_window": self.sliding_window,
            "position_bias": self._held_biases.get_config(),
            "implementation": self.implementation if self._may_tile else None,
        }
        config.update({name: value for name, value in optional.items() if value is not None})
        return {**super().get_config(), **config}

    # What stands around every mechanism.

    @property
    def _layout(self) -> MemoryLayout:
        return MemoryLayout(1, self._widths[2], self._widths[1])

    @property
    def _uses_positions(self) -> bool:
        return self.sliding_window is not None or bool(self._held_biases.layers)

    def _as_sequence(self, shape: Shape) -> Shape:
        """An input's shape, less any heads axis."""
        return shape

    def _heads_for(self, query: Shape) -> int | None:
        return self._heads

    def _marks_output(self, request: Request) -> bool:
        """Whether the output carries the query's mask."""
        return True

    def _clear(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return clear_padding(x, mask)

    def _respond(self, request: Request, source: Source) -> Any:
        self._check_call(request, source)
        return self._read(request, self._remember(source))

    def _against(self, request: Request, prepared: Any) -> tuple[Request, PreparedMemory]:
        """The arguments of `attend`, once checked."""
        self._require_built("attend", *request, prepared)
        request = request._replace(query_mask=inputs.mask_of(request.query, request.query_mask))
        memory = PreparedMemory.read(prepared)
        self._layout.check("prepared", "prepare", memory, self.compute_dtype)
        self._check_request(request, tuple(memory.mask.shape))
        return request, memory

    def _remember(self, source: Source, offset: Tensor | None = None) -> PreparedMemory:
        value, key, value_mask, key_mask = source
        shared = key is None or key is value
        key, key_mask = inputs.read_sequence(value if shared else key, key_mask, self.compute_dtype)
        value, value_mask = inputs.read_sequence(value, value_mask, self.compute_dtype)
        mask = all_of(value_mask, key_mask)
        value = self._clear(value, mask)
        key = value if shared else self._clear(key, mask)
        return PreparedMemory(*self._keys_and_values(key, value, offset), mask)

    def _read(
        self, request: Request, memory: PreparedMemory, keys_at: Tensor = None, **options: Any
    ) -> Any:
        """`keys_at` has the keys' positions, if not 0, 1, 2…. `options` go to `_attend`."""
        self._check_build_was_finished()
        query, mask = inputs.read_sequence(request.query, request.query_mask, self.compute_dtype)
        examples, _, keys, _ = shape_of(memory.key)
        query, mask = (
            inputs.for_each_example(query, examples),
            inputs.for_each_example(mask, examples),
        )
        (batch, *_, queries, _), heads = shape_of(query), self._heads_for(query.shape)
        shape = (batch, heads or 1, queries, keys)
        at, from_zero = None, request.query_offset is None and keys_at is None
        if request.use_causal_mask or self._uses_positions:
            at = positions(queries, inputs.read_offset(request.query_offset, queries))
            keys_at = turn(positions(keys)) if keys_at is None else keys_at

        modifiers: list[Modifier] = [
            Mask(spread(x))
            for spread, x in ((per_key, memory.mask), (per_query, mask))
            if x is not None
        ]
        if request.use_causal_mask or self.sliding_window:
            causal, window = request.use_causal_mask, self.sliding_window
            modifiers.append(Band.of(at, keys_at, causal, window, from_zero))
        if request.segment_ids is not None:
            modifiers.append(read_segments(request.segment_ids, queries, keys))
        if request.attention_mask is not None:
            modifiers.append(Mask(inputs.read_pairwise(request.attention_mask, "bool", shape)))
        if self.soft_cap:
            modifiers.append(SoftCap(self.soft_cap))
        if request.attention_bias is not None:
            bias = inputs.read_pairwise(request.attention_bias, self._score_dtype, shape)
            modifiers.append(Bias(bias))
        modifiers += self._held_biases.modifiers(at, keys_at)

        output, weights, *state = self._attend(
            self._clear(query, mask),
            memory,
            at,
            scale=self._scale_factor(memory.key.shape[-1]),
            modifiers=modifiers,
            dropout=self._draw_dropout(self.dropout, request.training, shape),
            implementation=self.implementation if self._may_tile else "plain",
            needs_weights=bool(request.return_attention_scores),
            **options,
        )
        mask = mask if self._marks_output(request) else None
        return request.result(output, state, weights, mask, has_heads=bool(heads))

    def _scale_factor(self, terms: int) -> Tensor | None:
        if self.scale != "learned":
            return terms**-0.5 if self.scale is True else self.scale or None
        return self.learned_scale.factor()

    def _score_inputs(self, query: Tensor, key: Tensor) -> list[Tensor]:
        """For a mechanism's public `score`."""
        self._require_built("score", query, key)
        return [ops.convert_to_tensor(x, self.compute_dtype) for x in (query, key)]

    # Checks.

    def _check_build_was_finished(self) -> None:
        lacks_scale = self.scale == "learned" and not hasattr(self, "learned_scale")
        if lacks_scale or not self._held_biases.is_attached:
            option = 'scale="learned"' if lacks_scale else "position_bias"
            raise ValueError(
                f"`{option}` needs {type(self).__name__}.build to end with "
                "`super().build(query_shape, value_shape, key_shape)`."
            )

    def _read_widths(self, query: Shape, value: Shape, key: Shape | None) -> tuple[Any, ...]:
        query, value, key = map(self._as_sequence, (query, value, value if key is None else key))
        inputs.check_sequence("query", query, or_one_step=True)
        self._check_memory(value, key)
        inputs.check_query(query, value)
        self._widths = widths = (query[-1], value[-1], key[-1])
        return widths

    def _check_memory(self, value: Shape, key: Shape) -> None:
        inputs.check_memory(value, key)
        inputs.check_width("value", value, self._widths[1])
        inputs.check_width("key", key, self._widths[2])

    def _check_call(self, request: Request, source: Source) -> None:
        value_shape, key_shape = map(self._as_sequence, source.shapes)
        self._check_memory(value_shape, key_shape)
        inputs.check_padding_mask("value_mask", source.value_mask, value_shape)
        inputs.check_padding_mask("key_mask", source.key_mask, key_shape)
        self._check_request(request, value_shape)

    def _check_request(self, request: Request, memory: Shape) -> None:
        shape = inputs.shape_of(request.query)
        request.check(
            self._as_sequence(shape), memory, self._heads_for(shape), self._uses_positions
        )
        inputs.check_width("query", shape, self._widths[0])
