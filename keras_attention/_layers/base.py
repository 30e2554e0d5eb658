"""`AttentionBase`: the call, the masks and the step-by-step methods of every query-key layer."""

import inspect
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_attention._core import checks
from keras_attention._core.dropout import Dropout
from keras_attention._core.masks import Band, Masks, all_of, clear_padding, per_key, per_query
from keras_attention._core.positions import positions
from keras_attention._core.tensorflow_ops import is_ragged, to_ragged
from keras_attention._core.tensors import Shape, Tensor, dtype_of, same_shape, sizes_differ, widen
from keras_attention._core.weights import weigh_and_mix
from keras_attention._layers import inputs, recording
from keras_attention._layers.keras_private import set_keras_mask, sublayers
from keras_attention._layers.layer import Layer
from keras_attention._layers.scale import LearnedScale, check_scale


class PreparedMemory(NamedTuple):
    """What `prepare` returns: a memory that has been projected once, for many queries.

    Example:
        >>> layer, memory = ka.BahdanauAttention(16), np.ones((2, 7, 8))
        >>> layer.build((None, 3), memory.shape)
        >>> prepared = layer.prepare(memory)
        >>> tuple(prepared.mask.shape), tuple(layer.attend(np.ones((2, 3)), prepared).shape)
        ((2, 7), (2, 8))
    """

    key: Tensor  # (batch, heads, keys, width)
    value: Tensor  # (batch, heads, keys, width)
    mask: Tensor  # (batch, keys)

    @classmethod
    def read(cls, prepared: Any) -> "PreparedMemory":
        """Takes any tuple of the three, since a SavedModel gives back a class of its own."""
        if not isinstance(prepared, tuple) or len(prepared) != len(cls._fields):
            checks.refuse("prepared", "be the result of `prepare`", type(prepared))
        return cls(*prepared)


class Request(NamedTuple):
    """The arguments of a call that concern its queries."""

    query_mask: Tensor | None = None
    attention_mask: Tensor | None = None
    attention_bias: Tensor | None = None
    query_offset: Tensor | None = None
    use_causal_mask: bool = False
    return_attention_scores: bool = False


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
        seed: Seeds dropout.

    Example:
        >>> class Nearest(ka.AttentionBase):
        ...     def score(self, query, key):
        ...         return -keras.ops.sum((query[:, :, None] - key[:, None]) ** 2, axis=-1)
        >>> tuple(Nearest()(np.ones((2, 5, 8)), np.ones((2, 7, 8))).shape)
        (2, 5, 8)
    """

    _heads: int | None = None  # None if the weights have no heads axis

    def __init__(
        self,
        *,
        scale: bool | float | str = False,
        dropout: float = 0.0,
        soft_cap: float | None = None,
        sliding_window: int | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.scale = check_scale(scale)
        self.dropout = checks.rate("dropout", dropout)
        self.soft_cap = checks.optional_positive("soft_cap", soft_cap)
        self.sliding_window = checks.optional_integer("sliding_window", sliding_window)
        self._set_seed(seed, draws=self.dropout > 0)
        self._widths: tuple[int | None, ...] = (None, None, None)

    def score(self, query: Tensor, key: Tensor) -> Tensor:
        """Scores (batch, queries, width) against (batch, keys, width): (batch, queries, keys).

        Both arrive as float32 or wider, with zeros at padded positions. Scaling comes afterwards.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define `score(self, query, key)`, which returns a "
            "tensor of shape (batch, queries, keys)."
        )

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        key_shape = value_shape if key_shape is None else key_shape
        self._check_shapes(query_shape, value_shape, key_shape)
        self._widths = widths = (query_shape[-1], value_shape[-1], key_shape[-1])
        self._build_weights(*widths)
        if self.scale == "learned":
            start = self._terms(key_shape[-1]) ** -0.5
            self.learned_scale = LearnedScale(start, dtype=self.dtype_policy, name="learned_scale")
            self.learned_scale.build()
        self._freeze_parts()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and "value" not in kwargs:
            raise ValueError(
                "`query` and `value` must be separate arguments: `layer(query, value)`, or "
                "`layer(x, x)` for self-attention. Received: one argument, of type "
                f"{type(args[0]).__name__}"
            )
        return super().__call__(*args, **kwargs)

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
    ) -> Any:
        request = Request(
            query_mask,
            attention_mask,
            attention_bias,
            query_offset,
            use_causal_mask,
            return_attention_scores,
        )
        self._check_call(query, value, key, value_mask, key_mask, request)
        memory = self._read_memory(value, key, value_mask, key_mask)
        return self._answer(query, memory, request, training)

    def prepare(
        self, value: Tensor, key: Tensor | None = None, mask: Tensor | None = None
    ) -> PreparedMemory:
        """Projects a memory once, for any number of calls of `attend`."""
        self._require_built("prepare", value, key, mask)
        value_shape = inputs.shape_of(value)
        self._check_memory(value_shape, value_shape if key is None else inputs.shape_of(key))
        inputs.check_padding_mask("mask", mask, value_shape)
        memory = self._read_memory(
            value, key, inputs.mask_of(value, mask), inputs.mask_of(key, mask)
        )
        if memory.mask is not None:
            return memory
        batch, _, keys, _ = ops.shape(memory.key)
        return memory._replace(mask=ops.ones((batch, keys), "bool"))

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
    ) -> Any:
        """Equals a full call on the memory that `prepare` was given."""
        self._require_built("attend", query, prepared, query_mask, attention_mask, attention_bias)
        prepared = self._read_prepared(prepared)
        request = Request(
            query_mask=inputs.mask_of(query, query_mask),
            attention_mask=attention_mask,
            attention_bias=attention_bias,
            query_offset=query_offset,
            use_causal_mask=use_causal_mask,
            return_attention_scores=return_attention_scores,
        )
        self._check_request(inputs.shape_of(query), tuple(prepared.mask.shape), request)
        return self._answer(query, prepared, request, training)

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None
    ) -> Shape:
        return (*query_shape[:-1], value_shape[-1])

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(self.call).bind(*args, **kwargs).arguments
        query, value = given["query"], given["value"]
        request = Request(**{name: given[name] for name in Request._fields if name in given})
        self._check_call(
            query, value, given.get("key"), given.get("value_mask"), given.get("key_mask"), request
        )
        shape = self.compute_output_shape(tuple(query.shape), tuple(value.shape))
        output = keras.KerasTensor(shape, self.compute_dtype, ragged=is_ragged(query))
        set_keras_mask(output, request.query_mask)
        if not request.return_attention_scores:
            return output
        shape = self._weights_shape(tuple(query.shape), value.shape[1])
        return output, keras.KerasTensor(shape, self._score_dtype)

    def get_config(self) -> dict[str, Any]:
        config = {"scale": self.scale, "dropout": self.dropout, "seed": self.seed}
        # Not every subclass takes these two, and one that does not must not be handed them.
        optional = {"soft_cap": self.soft_cap, "sliding_window": self.sliding_window}
        config.update({name: value for name, value in optional.items() if value is not None})
        return {**super().get_config(), **config}

    # What a built-in mechanism overrides. Between the projections, tensors have a heads axis.

    def _build_weights(self, query_width: Any, value_width: Any, key_width: Any) -> None:
        if any(not layer.built for layer in sublayers(self)):
            # A user's `score` may call layers of its own, which must have weights before loading.
            self.score(*(ops.ones((1, 1, n), self._score_dtype) for n in (query_width, key_width)))

    def _terms(self, key_width: Any) -> int:
        """How many terms a score sums."""
        return int(key_width)

    def _uses_positions(self) -> bool:
        return self.sliding_window is not None

    def _project_query(self, query: Tensor, offset: Tensor | None) -> Tensor:
        return ops.expand_dims(query, 1)

    def _project_key(self, key: Tensor, offset: Tensor | None) -> Tensor:
        return ops.expand_dims(key, 1)

    def _project_value(self, value: Tensor) -> Tensor:
        return ops.expand_dims(value, 1)

    def _project_output(self, mix: Tensor) -> Tensor:
        return ops.squeeze(mix, 1)

    def _mix(
        self,
        query: Tensor,
        memory: PreparedMemory,
        masks: Masks,
        band: Band,
        dropout: Dropout | None,
        with_weights: bool,
    ) -> tuple[Tensor, Tensor | None]:
        query, key = ops.squeeze(widen(query), 1), ops.squeeze(widen(memory.key), 1)
        scores = self.score(query, key)
        expected = (*query.shape[:2], key.shape[1])
        if len(scores.shape) != 3 or any(map(sizes_differ, scores.shape, expected)):
            rule = f"have shape (batch, queries, keys), here {expected}"
            checks.refuse_shape("score(query, key)", rule, scores.shape)
        scores = ops.cast(ops.expand_dims(scores, 1), self._score_dtype)
        scores = self._scaled(scores, key.shape[-1])
        return weigh_and_mix(scores, memory.value, masks, band, self.soft_cap, dropout)

    # The steps that all mechanisms share.

    def _scaled(self, x: Tensor, terms: int) -> Tensor:
        if self.scale == "learned":
            if not hasattr(self, "learned_scale"):
                raise ValueError(
                    f'`scale="learned"` needs {type(self).__name__}.build to end with '
                    "`super().build(query_shape, value_shape, key_shape)`."
                )
            return x * self.learned_scale.factor()
        if isinstance(self.scale, bool):
            return x * terms**-0.5 if self.scale else x
        return x * self.scale

    def _dropout_seed(self, training: bool | None) -> Tensor | None:
        return self._next_seed() if self.dropout and training else None

    def _read_memory(
        self,
        value: Tensor,
        key: Tensor | None,
        value_mask: Tensor | None,
        key_mask: Tensor | None,
        offset: Tensor | None = None,
    ) -> PreparedMemory:
        shared = key is None or key is value
        key, key_mask = inputs.read_sequence(value if shared else key, key_mask, self.compute_dtype)
        value, value_mask = inputs.read_sequence(value, value_mask, self.compute_dtype)
        mask = all_of(value_mask, key_mask)
        value = clear_padding(value, mask)
        key = value if shared else clear_padding(key, mask)
        return PreparedMemory(self._project_key(key, offset), self._project_value(value), mask)

    def _answer(
        self, query: Tensor, memory: PreparedMemory, request: Request, training: bool | None
    ) -> Any:
        """`_attend` for a public method: with a new seed, and in sight of `inspection`."""
        seed = self._dropout_seed(training)
        keep = recording.offer(self, lambda: self._map_shape(query, memory))
        if keep is None:
            return self._attend(query, memory, request, seed)
        asking = request._replace(return_attention_scores=True)
        output, weights = self._attend(query, memory, asking, seed)
        keep(weights)
        return (output, weights) if request.return_attention_scores else output

    def _attend(
        self, given: Tensor, memory: PreparedMemory, request: Request, seed: Tensor | None
    ) -> Any:
        query, query_mask = inputs.read_sequence(given, request.query_mask, self.compute_dtype)
        offset = inputs.read_offset(request.query_offset, ops.shape(query)[1])
        query = self._project_query(clear_padding(query, query_mask), offset)
        batch, heads, queries, _ = ops.shape(query)
        keys = ops.shape(memory.key)[2]
        shape = (batch, heads, queries, keys)

        band = Band.of(request.use_causal_mask, self.sliding_window)
        masks = Masks(
            query=per_query(query_mask),
            key=per_key(memory.mask),
            pairs=inputs.read_pairwise(request.attention_mask, "bool", shape),
            bias=inputs.read_pairwise(request.attention_bias, self._score_dtype, shape),
        )
        if band != Band():
            masks = masks._replace(
                query_positions=positions(queries, offset),
                key_positions=ops.swapaxes(positions(keys), 2, 3),
            )
        dropout = None if seed is None else Dropout.draw(self.dropout, seed, shape)
        with_weights = request.return_attention_scores
        mix, weights = self._mix(query, memory, masks, band, dropout, with_weights)

        output = self._project_output(mix)
        one_step = len(inputs.shape_of(given)) == 2
        if one_step:
            output = ops.squeeze(output, 1)
        if is_ragged(given):
            output = to_ragged(output, like=given)
        elif query_mask is not None:
            set_keras_mask(output, ops.squeeze(query_mask, 1) if one_step else query_mask)
        if not with_weights:
            return output
        weights = ops.squeeze(weights, 2) if one_step else weights
        return output, weights if self._heads else ops.squeeze(weights, 1)

    def _weights_shape(self, query_shape: Shape, keys: int | None) -> Shape:
        heads = (self._heads,) if self._heads else ()
        return (query_shape[0], *heads, *query_shape[1:-1], keys)

    def _map_shape(self, query: Tensor, memory: PreparedMemory) -> Shape:
        shape = tuple(query.bounding_shape()) if is_ragged(query) else inputs.shape_of(query)
        return self._weights_shape(shape, memory.key.shape[2])

    # Checks.

    def _memory_layout(self) -> tuple[int | None, ...]:
        """The heads of projected keys and values, and the width of each."""
        return 1, self._widths[2], self._widths[1]

    def _read_prepared(self, prepared: Any) -> PreparedMemory:
        prepared = PreparedMemory.read(prepared)
        self._check_own("prepared", "prepare", *prepared)
        return prepared

    def _check_own(self, name: str, maker: str, key: Tensor, value: Tensor, mask: Tensor) -> None:
        heads, *widths = self._memory_layout()
        shapes = [tuple(x.shape) for x in (key, value, mask)]
        batch, keys = (*shapes[2], None, None)[:2]
        expected = [*((batch, heads, keys, width) for width in widths), (batch, keys)]
        if dtype_of(value) != self.compute_dtype or not all(map(same_shape, shapes, expected)):
            rule = f"come from this layer's `{maker}`: {self.compute_dtype}, of shapes {expected}"
            checks.refuse(name, rule, (dtype_of(value), shapes))

    def _check_shapes(self, query: Shape, value: Shape, key: Shape) -> None:
        inputs.check_sequence("query", query, or_one_step=True)
        self._check_memory(value, key)
        inputs.check_batch("query", query, "value", value)

    def _check_memory(self, value: Shape, key: Shape) -> None:
        inputs.check_memory(value, key)
        inputs.check_width("value", value, self._widths[1])
        inputs.check_width("key", key, self._widths[2])

    def _check_call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None,
        value_mask: Tensor | None,
        key_mask: Tensor | None,
        request: Request,
    ) -> None:
        value_shape = tuple(value.shape)
        key_shape = value_shape if key is None else tuple(key.shape)
        self._check_memory(value_shape, key_shape)
        inputs.check_padding_mask("value_mask", value_mask, value_shape)
        inputs.check_padding_mask("key_mask", key_mask, key_shape)
        self._check_request(tuple(query.shape), value_shape, request)

    def _check_request(self, query: Shape, memory: Shape, request: Request) -> None:
        inputs.check_sequence("query", query, or_one_step=True)
        inputs.check_width("query", query, self._widths[0])
        inputs.check_batch("query", query, "value", memory)
        inputs.check_padding_mask("query_mask", request.query_mask, query)
        one_step = len(query) == 2
        scores = (query[0], self._heads or 1, 1 if one_step else query[1], memory[1])
        inputs.check_pairwise("attention_mask", request.attention_mask, scores, bool(self._heads))
        inputs.check_pairwise("attention_bias", request.attention_bias, scores, bool(self._heads))
        inputs.check_offset(request.query_offset, query[0])
        positional = request.use_causal_mask or self._uses_positions()
        if one_step and positional and request.query_offset is None:
            rule = (
                "give the position of a one-step query that uses a causal mask, a sliding window "
                "or rotary positions"
            )
            checks.refuse("query_offset", rule, None)
