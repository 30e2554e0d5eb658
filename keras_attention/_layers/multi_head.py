"""Multi-head attention."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_attention._core import checks
from keras_attention._core.attention import attention
from keras_attention._core.heads import swap_heads_and_length
from keras_attention._core.positions import positions
from keras_attention._core.scores import DotProduct
from keras_attention._core.tensorflow_ops import is_ragged
from keras_attention._core.tensors import Shape, Tensor, constant, widen
from keras_attention._layers import inputs
from keras_attention._layers.base import AttentionBase
from keras_attention._layers.cache import CacheView, KeyValueCache
from keras_attention._layers.keras_private import get_keras_mask, set_keras_mask
from keras_attention._layers.layer import WeightOptions, register
from keras_attention._layers.memory import MemoryLayout, PreparedMemory
from keras_attention._layers.projection import HeadNorm, Projection
from keras_attention._layers.request import Request
from keras_attention._layers.rotary import Rotary, read_rotary
from keras_attention._layers.tap import tappable


@register
class MultiHeadAttention(AttentionBase):
    """Attention in each of several learned projections (Vaswani et al., 2017, section 3.2.2).

        headᵢ = softmax((query·Qᵢ)(key·Kᵢ)ᵀ / √key_dim) · (value·Vᵢ)
        output = Σ headᵢ·Oᵢ

    It has the weights of `keras.layers.MultiHeadAttention`, and loads that layer's weight files.

    Args:
        num_heads: The number of query heads.
        key_dim: The width of each head's queries and keys.
        value_dim: The width of each head's values; `key_dim` by default.
        dropout: The share of weights that is dropped in training.
        use_bias: Whether the four projections have biases.
        output_shape: The output's width, or its last axes; the query's width by default.
        scale: `True` divides scores by the square root of `key_dim`, `False` leaves them, a
            positive number multiplies them, and `"learned"` trains the factor.
        num_key_value_heads: Fewer key/value heads, each shared by consecutive query heads.
        rotary: A `Rotary`, for rotary positions.
        rotary_base: Short for `rotary=Rotary(rotary_base)`.
        qk_norm: RMS-normalizes each head's queries and keys, before any rotation.
        soft_cap: If c, a scaled score s becomes c·tanh(s/c).
        sliding_window: If w, a query reads keys at most w - 1 positions from its own.
        position_bias: A `PositionBias`, or a list of them, which is added to the scaled scores.
        implementation: `"plain"`, `"tiled"` (linear memory) or `"auto"`.
        seed: Seeds dropout.

    Example:
        >>> layer, x = ka.MultiHeadAttention(num_heads=4, key_dim=16), np.ones((2, 5, 64))
        >>> tuple(layer(x, x, use_causal_mask=True).shape)
        (2, 5, 64)
        >>> output, cache = layer.step(x, layer.init_cache(batch_size=2, max_length=10))
        >>> cache.index.numpy().tolist()
        [5, 5]
    """

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        value_dim: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        output_shape: int | Sequence[int] | None = None,
        *,
        scale: bool | float | str = True,
        num_key_value_heads: int | None = None,
        rotary: Rotary | None = None,
        rotary_base: float | None = None,
        qk_norm: bool = False,
        soft_cap: float | None = None,
        sliding_window: int | None = None,
        position_bias: Any = None,
        implementation: str = "auto",
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            scale=scale,
            dropout=dropout,
            soft_cap=soft_cap,
            sliding_window=sliding_window,
            position_bias=position_bias,
            implementation=implementation,
            seed=seed,
            **kwargs,
        )
        self.num_heads = self._heads = checks.integer("num_heads", num_heads)
        self.key_dim = checks.integer("key_dim", key_dim)
        self.value_dim = checks.optional_integer("value_dim", value_dim) or self.key_dim
        self.use_bias = checks.flag("use_bias", use_bias)
        self.num_key_value_heads = (
            checks.optional_integer("num_key_value_heads", num_key_value_heads) or self.num_heads
        )
        if self.num_heads % self.num_key_value_heads:
            rule = f"divide `num_heads`, {num_heads}"
            checks.refuse("num_key_value_heads", rule, num_key_value_heads)
        self.rotary_base = checks.optional_positive("rotary_base", rotary_base)
        self.rotary = self._turning = read_rotary(rotary, self.rotary_base, self.key_dim)
        self.qk_norm = checks.flag("qk_norm", qk_norm)
        # Private, as in Keras: `summary()` would take `output_shape` for the layer's whole output.
        self._output_axes: tuple[int, ...] = ()
        if output_shape is not None:
            sizes = output_shape if isinstance(output_shape, Sequence) else [output_shape]
            self._output_axes = tuple(checks.integer("output_shape", size) for size in sizes)
        self._options = WeightOptions(locals())

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        query_width, value_width, key_width = self._read_widths(query_shape, value_shape, key_shape)

        def projection(name: str, source: tuple[int, ...], target: tuple[int, ...]) -> Projection:
            return Projection(
                source, target, self.use_bias, self._options, dtype=self.dtype_policy, name=name
            )

        # These attribute names, in this order, are the layout of Keras's weight files.
        heads, shared = self.num_heads, self.num_key_value_heads
        self.query_dense = projection("query", (query_width,), (heads, self.key_dim))
        self.key_dense = projection("key", (key_width,), (shared, self.key_dim))
        self.value_dense = projection("value", (value_width,), (shared, self.value_dim))
        self.output_dense = projection(
            "attention_output", (heads, self.value_dim), tuple(self._output_axes) or (query_width,)
        )
        if self.qk_norm:
            self.query_norm = HeadNorm(dtype=self.dtype_policy, name="query_norm")
            self.key_norm = HeadNorm(dtype=self.dtype_policy, name="key_norm")
            for norm in (self.query_norm, self.key_norm):
                norm.build((self.key_dim,))
        super().build(query_shape, value_shape, key_shape)

    def score(self, query: Tensor, key: Tensor) -> Tensor:
        """The scores before scaling: (batch, heads, queries, keys)."""
        query, key = self._score_inputs(query, key)
        query = self._heads_of("query", query, positions(ops.shape(query)[1]))
        key = self._heads_of("key", key, positions(ops.shape(key)[1]))
        return DotProduct()(widen(query), widen(key))

    def _keys_and_values(self, key: Tensor, value: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        key = self._heads_of("key", key, positions(ops.shape(key)[1], offset))
        return key, swap_heads_and_length(self.value_dense(value))

    def _attend(
        self, query: Tensor, memory: PreparedMemory, at: Tensor, **rules: Any
    ) -> tuple[Tensor, Tensor]:
        query = self._heads_of("query", query, at)
        mix, weights = attention(query, memory.key, memory.value, score=DotProduct(), **rules)
        return self.output_dense(swap_heads_and_length(mix)), weights

    def _heads_of(self, role: str, x: Tensor, at: Tensor) -> Tensor:
        """Queries or keys, projected to (batch, heads, length, key_dim)."""
        x = swap_heads_and_length(getattr(self, f"{role}_dense")(x))
        if self.qk_norm:
            x = getattr(self, f"{role}_norm")(x)
        return x if self._turning is None else self._turning(x, at)

    def init_cache(self, batch_size: Tensor, max_length: Tensor) -> KeyValueCache:
        """An empty cache for `step`, with room for `max_length` positions in each row."""
        self._require_built("init_cache", batch_size, max_length)
        batch_size = checks.integer_or_tensor("batch_size", batch_size, minimum=0)
        max_length = checks.integer_or_tensor("max_length", max_length)
        slots = (batch_size, self.num_key_value_heads, max_length)
        return KeyValueCache(
            key=ops.zeros((*slots, self.key_dim), self.compute_dtype),
            value=ops.zeros((*slots, self.value_dim), self.compute_dtype),
            mask=ops.zeros((batch_size, max_length), "bool"),
            index=ops.zeros((batch_size,), "int32"),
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
    ) -> tuple[Any, ...]:
        """Causal self-attention for the next positions: returns `(output, cache)`.

        `x` is (batch, steps, width), or (batch, width) for one step. The cache remembers `mask`,
        so prompts of different lengths share a batch when padded on the left. `attention_bias`
        and the weights, which come last if asked for, have one key for each of the cache's slots.
        `segment_ids` has the ids of the whole sequence, at least up to these positions.

        Running past `max_length` raises; XLA cannot raise, so there the output is NaN. A cache
        that is at least as long as the `sliding_window` never fills.
        """
        self._require_built("step", x, cache, mask, attention_bias, segment_ids)
        if not isinstance(cache, tuple) or len(cache) != len(KeyValueCache._fields):
            checks.refuse("cache", "be the result of `init_cache` or `step`", type(cache))
        cache, shape = KeyValueCache(*cache), inputs.shape_of(x)
        self._layout.check("cache", "init_cache", cache, self.compute_dtype)
        mask = inputs.mask_of(x, mask)
        if is_ragged(x):
            checks.refuse("x", "be dense: pad prompts on the left, and give `mask`", type(x))
        inputs.check_sequence("x", shape, or_one_step=True)
        inputs.check_batch("x", shape, "cache", tuple(cache.mask.shape))
        inputs.check_padding_mask("mask", mask, shape)
        for width in self._widths:
            inputs.check_width("x", shape, width)
        request = Request(
            x,
            query_mask=mask,
            training=training,
            attention_bias=attention_bias,
            query_offset=cache.index,
            use_causal_mask=True,
            return_attention_scores=return_attention_scores,
        )
        self._check_request(request, tuple(cache.mask.shape))

        new = self._remember(x, None, mask, None, offset=cache.index)
        view = CacheView(cache, new, self.sliding_window)
        request = request._replace(
            attention_bias=view.by_key(attention_bias), segment_ids=view.segments(segment_ids)
        )
        result = self._read(request, view.memory, view.positions)
        output, *weights = result if return_attention_scores else (result,)
        fits = ops.reshape(view.fits, (-1, *(1 for _ in output.shape[1:])))
        checked = ops.where(fits, output, constant(math.nan, output))
        set_keras_mask(checked, get_keras_mask(output))
        return checked, view.after, *map(view.by_slot, weights)

    @property
    def _layout(self) -> MemoryLayout:
        return MemoryLayout(self.num_key_value_heads, self.key_dim, self.value_dim)

    @property
    def _uses_positions(self) -> bool:
        return super()._uses_positions or self._turning is not None

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None
    ) -> Shape:
        return (*query_shape[:-1], *(self._output_axes or query_shape[-1:]))

    def get_config(self) -> dict[str, Any]:
        names = (
            *("num_heads", "key_dim", "value_dim", "use_bias", "num_key_value_heads"),
            *("rotary_base", "qk_norm", "soft_cap", "sliding_window"),
        )
        config = super().get_config()
        if self._turning and not self.rotary_base:
            config["rotary"] = keras.saving.serialize_keras_object(self._turning)
        return {
            **config,
            **{name: getattr(self, name) for name in names},
            "output_shape": tuple(self._output_axes) or None,
            **self._options.get_config(),
        }
