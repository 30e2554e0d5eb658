"""Multi-head attention."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_attention._arguments import axes, checks
from keras_attention._backend.keras_private import (
    projections,
    set_gate,
)
from keras_attention._backend.tensors import Shape, Tensor, widen
from keras_attention._base.cached import Cached
from keras_attention._base.layer import WeightOptions, register
from keras_attention._base.memory import MemoryLayout, PreparedMemory
from keras_attention._core.attention import attention
from keras_attention._core.heads import swap_heads_and_length
from keras_attention._core.positions import positions
from keras_attention._core.scores import DotProduct
from keras_attention._layers.multi_head.like_keras import LikeKeras
from keras_attention._layers.multi_head.projection import HeadNorm, Projection, own_policy
from keras_attention._layers.rotary import Rotary, read_rotary


@register
class MultiHeadAttention(LikeKeras, Cached):
    """Attention in each of several learned projections (Vaswani et al., 2017, section 3.2.2).

        headᵢ = softmax((query·Qᵢ)(key·Kᵢ)ᵀ / √key_dim) · (value·Vᵢ)
        output = Σ headᵢ·Oᵢ

    It has the arguments and the weights of `keras.layers.MultiHeadAttention`, and takes that
    layer's configs and weight files. The projections `query_dense`, `key_dense`, `value_dense` and
    `output_dense` take LoRA and `quantize`.

    Args:
        num_heads: The number of query heads.
        key_dim: The width of each head's queries and keys.
        value_dim: The width of each head's values; `key_dim` by default.
        dropout: The share of weights that is dropped in training.
        use_bias: Whether the four projections have biases.
        output_shape: The output's width, or its last axes; the query's width by default.
        attention_axes: For inputs of rank 4 or more, the axes to attend over; by default all
            between the batch and the width. Positions count along them row by row.
        use_gate: Multiplies each head's mix by a sigmoid of a fifth projection, of the query.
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
        flash_attention: Keras's name for it: `True` is `"tiled"`, and `False` is `"plain"`.
        keras_masks: Treats masks and padding as Keras's layer does, for weights that were trained
            there. `convert` sets it.
        activity_regularizer: As in Keras, it applies to each projection's output.
        seed: Seeds dropout.

    Examples:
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
        attention_axes: int | Sequence[int] | None = None,
        *,
        use_gate: bool = False,
        scale: bool | float | str = True,
        num_key_value_heads: int | None = None,
        rotary: Rotary | None = None,
        rotary_base: float | None = None,
        qk_norm: bool = False,
        soft_cap: float | None = None,
        sliding_window: int | None = None,
        position_bias: Any = None,
        implementation: str = "auto",
        flash_attention: bool | None = None,
        keras_masks: bool = False,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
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
            implementation=read_flash(flash_attention, implementation),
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
        self._activity_penalty = keras.regularizers.get(activity_regularizer)
        self.attention_axes = self._axes = axes.check_axes(attention_axes)
        self.use_gate = self._is_gated = checks.flag("use_gate", use_gate)
        self.keras_masks = checks.flag("keras_masks", keras_masks)

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        shapes = self._check_shapes(query_shape, value_shape, key_shape)
        query_width, value_width, key_width = self._read_widths(*shapes)

        def projection(name: str, source: Any, target: Any, **options: Any) -> Projection:
            options |= {
                "dtype": own_policy(self, name),
                "activity_regularizer": self._activity_penalty,
            }
            return Projection(source, target, self.use_bias, self._options, name=name, **options)

        # These attribute names, in this order, are the layout of Keras's weight files.
        heads, shared = self.num_heads, self.num_key_value_heads
        self.query_dense = projection("query", (query_width,), (heads, self.key_dim))
        self.key_dense = projection("key", (key_width,), (shared, self.key_dim))
        if self._is_gated:
            gate = projection("gate", (query_width,), (heads, self.value_dim), activation="sigmoid")
            set_gate(self, gate)
        self.value_dense = projection("value", (value_width,), (shared, self.value_dim))
        self.output_dense = projection(
            "attention_output", (heads, self.value_dim), tuple(self._output_axes) or (query_width,)
        )
        if self.qk_norm:
            self.query_norm = HeadNorm(dtype=self.dtype_policy, name="query_norm")
            self.key_norm = HeadNorm(dtype=self.dtype_policy, name="key_norm")
            for norm in (self.query_norm, self.key_norm):
                norm.build((self.key_dim,))
        super().build(*shapes)

    def score(self, query: Tensor, key: Tensor) -> Tensor:
        """The scores before scaling: (batch, heads, queries, keys)."""
        query, key = self._score_inputs(query, key)
        query = self._heads_of("query", query, positions(ops.shape(query)[1]))
        key = self._heads_of("key", key, positions(ops.shape(key)[1]))
        return DotProduct()(widen(query), widen(key))

    def _keys_and_values(self, key: Tensor, value: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        at = self._turning and positions(ops.shape(key)[1], offset)
        return self._heads_of("key", key, at), self._project("value", value)

    def _attend(
        self, query: Tensor, memory: PreparedMemory, at: Tensor, **rules: Any
    ) -> tuple[Tensor, Tensor]:
        heads, attend = self._heads_of("query", query, at), rules.pop("by", attention)
        mix, weights = attend(heads, memory.key, memory.value, score=DotProduct(), **rules)
        if self._is_gated:
            mix = mix * self._project("gate", query)
        output = axes.project_by_example(self.output_dense, swap_heads_and_length(mix))
        return ops.cast(output, self.compute_dtype), weights

    def _project(self, role: str, x: Tensor) -> Tensor:
        """To (batch, heads, length, width). A projection may have a dtype policy of its own."""
        x = axes.project_by_example(projections(self)[role], x)
        return swap_heads_and_length(ops.cast(x, self.compute_dtype))

    def _heads_of(self, role: str, x: Tensor, at: Tensor) -> Tensor:
        """Queries or keys, as they are scored."""
        x = self._project(role, x)
        if self.qk_norm:
            x = getattr(self, f"{role}_norm")(x)
        return x if self._turning is None else self._turning(x, at)

    @property
    def _layout(self) -> MemoryLayout:
        return MemoryLayout(self.num_key_value_heads, self.key_dim, self.value_dim)

    @property
    def _uses_positions(self) -> bool:
        return super()._uses_positions or self._turning is not None

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None
    ) -> Shape:
        self._check_shapes(query_shape, value_shape, key_shape)
        leading = super().compute_output_shape(query_shape, value_shape)[:-1]
        return (*leading, *(self._output_axes or query_shape[-1:]))

    def get_config(self) -> dict[str, Any]:
        names = (
            *("num_heads", "key_dim", "value_dim", "use_bias", "num_key_value_heads"),
            *("rotary_base", "qk_norm", "soft_cap", "sliding_window"),
        )
        config = super().get_config()
        if self._turning and not self.rotary_base:
            config["rotary"] = keras.saving.serialize_keras_object(self._turning)
        # Not every subclass takes these, and one that does not must not be handed them.
        optional = {
            "attention_axes": self._axes and tuple(self._axes),
            "use_gate": self._is_gated,
            "keras_masks": self.keras_masks,
            "activity_regularizer": keras.regularizers.serialize(self._activity_penalty),
        }
        return {
            **config,
            **{name: value for name, value in optional.items() if value},
            **{name: getattr(self, name) for name in names},
            "output_shape": tuple(self._output_axes) or None,
            **self._options.get_config(),
        }


def read_flash(flash_attention: Any, implementation: str) -> str:
    if flash_attention is None:
        return implementation
    meant = "tiled" if checks.flag("flash_attention", flash_attention) else "plain"
    if implementation not in ("auto", meant):
        rule = f"be left out, as it means {meant!r} and `implementation` is {implementation!r}"
        checks.refuse("flash_attention", rule, flash_attention)
    return meant
