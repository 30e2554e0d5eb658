"""Multi-head attention."""

import math
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_attention._core import checks
from keras_attention._core.positions import rotate
from keras_attention._core.tensorflow_ops import is_ragged
from keras_attention._core.tensors import Shape, Tensor, constant
from keras_attention._layers import inputs
from keras_attention._layers.base import PreparedMemory, Request
from keras_attention._layers.built_in import BuiltInAttention
from keras_attention._layers.cache import KeyValueCache, append
from keras_attention._layers.keras_private import get_keras_mask, set_keras_mask
from keras_attention._layers.layer import WeightOptions, register
from keras_attention._layers.projection import HeadNorm, Projection


@register
class MultiHeadAttention(BuiltInAttention):
    """Scaled dot-product attention in each of several learned projections (Vaswani et al., 2017).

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
        rotary_base: Turns on rotary positions, which pair feature i with i + `key_dim`/2.
        qk_norm: RMS-normalizes each head's queries and keys, before any rotation.
        soft_cap: If c, a scaled score s becomes c·tanh(s/c).
        sliding_window: If w, a query reads keys at most w - 1 positions from its own.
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
        rotary_base: float | None = None,
        qk_norm: bool = False,
        soft_cap: float | None = None,
        sliding_window: int | None = None,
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
        if self.rotary_base and self.key_dim % 2:
            checks.refuse("key_dim", "be even, as `rotary_base` turns pairs of features", key_dim)
        self.qk_norm = checks.flag("qk_norm", qk_norm)
        # Private, as in Keras: `summary()` would take `output_shape` for the layer's whole output.
        self._output_axes: tuple[int, ...] = ()
        if output_shape is not None:
            sizes = output_shape if isinstance(output_shape, Sequence) else [output_shape]
            self._output_axes = tuple(checks.integer("output_shape", size) for size in sizes)
        self._options = WeightOptions(locals())

    def _build_weights(self, query_width: int, value_width: int, key_width: int) -> None:
        def projection(name: str, source: tuple[int, ...], target: tuple[int, ...]) -> Projection:
            layer = Projection(
                source, target, self.use_bias, self._options, dtype=self.dtype_policy, name=name
            )
            layer.build()
            return layer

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

    def step(
        self,
        x: Tensor,
        cache: KeyValueCache,
        mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        *,
        training: bool | None = None,
        return_attention_scores: bool = False,
    ) -> tuple[Any, ...]:
        """Causal self-attention for the next positions: returns `(output, cache)`.

        `x` is (batch, steps, width), or (batch, width) for one step. The cache remembers `mask`,
        so prompts of different lengths share a batch when padded on the left. `attention_bias`
        and the weights, which come last if asked for, have `max_length` keys. Running past
        `max_length` raises; XLA cannot raise, so there the output is NaN.
        """
        self._require_built("step", x, cache, mask, attention_bias)
        if not isinstance(cache, tuple) or len(cache) != len(KeyValueCache._fields):
            checks.refuse("cache", "be the result of `init_cache` or `step`", type(cache))
        cache, shape = KeyValueCache(*cache), inputs.shape_of(x)
        self._check_own("cache", "init_cache", *cache[:3])
        mask = inputs.mask_of(x, mask)
        if is_ragged(x):
            checks.refuse("x", "be dense: pad prompts on the left, and give `mask`", type(x))
        inputs.check_sequence("x", shape, or_one_step=True)
        inputs.check_batch("x", shape, "cache", tuple(cache.mask.shape))
        inputs.check_padding_mask("mask", mask, shape)
        for width in self._widths:
            inputs.check_width("x", shape, width)
        request = Request(
            query_mask=mask,
            attention_bias=attention_bias,
            query_offset=cache.index,
            use_causal_mask=True,
            return_attention_scores=return_attention_scores,
        )
        self._check_request(shape, tuple(cache.mask.shape), request)

        cache, fits = append(cache, self._read_memory(x, None, mask, None, offset=cache.index))
        memory = PreparedMemory(cache.key, cache.value, cache.mask)
        result = self._answer(x, memory, request, training)
        output, *weights = result if return_attention_scores else (result,)
        fits = ops.reshape(fits, (-1, *(1 for _ in output.shape[1:])))
        checked = ops.where(fits, output, constant(math.nan, output))
        set_keras_mask(checked, get_keras_mask(output))
        return checked, cache, *weights

    def _terms(self, key_width: int) -> int:
        return self.key_dim

    def _memory_layout(self) -> tuple[int | None, ...]:
        return self.num_key_value_heads, self.key_dim, self.value_dim

    def _uses_positions(self) -> bool:
        return super()._uses_positions() or self.rotary_base is not None

    def _project_query(self, query: Tensor, offset: Tensor | None) -> Tensor:
        query = swap_heads_and_length(self.query_dense.call(query))
        return self._rotated(self.query_norm.call(query) if self.qk_norm else query, offset)

    def _project_key(self, key: Tensor, offset: Tensor | None) -> Tensor:
        key = swap_heads_and_length(self.key_dense.call(key))
        return self._rotated(self.key_norm.call(key) if self.qk_norm else key, offset)

    def _project_value(self, value: Tensor) -> Tensor:
        return swap_heads_and_length(self.value_dense.call(value))

    def _project_output(self, mix: Tensor) -> Tensor:
        return self.output_dense.call(swap_heads_and_length(mix))

    def _rotated(self, x: Tensor, offset: Tensor | None) -> Tensor:
        return x if self.rotary_base is None else rotate(x, offset, self.rotary_base)

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None
    ) -> Shape:
        return (*query_shape[:-1], *(self._output_axes or query_shape[-1:]))

    def get_config(self) -> dict[str, Any]:
        names = (
            *("num_heads", "key_dim", "value_dim", "use_bias", "num_key_value_heads"),
            *("rotary_base", "qk_norm", "soft_cap", "sliding_window", "implementation"),
        )
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in names},
            "output_shape": tuple(self._output_axes) or None,
            **self._options.get_config(),
        }


def swap_heads_and_length(x: Tensor) -> Tensor:
    return ops.transpose(x, (0, 2, 1, 3))
