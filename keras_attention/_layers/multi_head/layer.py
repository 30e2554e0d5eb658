"""Multi-head attention."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_attention._arguments import axes, checks
from keras_attention._arguments.inputs import output_batch
from keras_attention._arguments.request import MemoryArguments, QueryArguments, split_arguments
from keras_attention._backend.keras_private import (
    projections,
    set_gate,
    with_private_names_of_keras,
)
from keras_attention._backend.tensors import Shape, Tensor
from keras_attention._base.attention_base import AttentionBase, output_spec
from keras_attention._base.layer import register
from keras_attention._base.projection import (
    NORM_EPSILON,
    HeadNorm,
    Projection,
    own_policy,
    project_by_example,
    read_output_shape,
    with_policies_of,
)
from keras_attention._base.weight_options import WeightOptions
from keras_attention._core.heads import swap_heads_and_length
from keras_attention._hooks.tap import tappable
from keras_attention._layers.multi_head.like_keras import LikeKeras
from keras_attention._layers.rotary import Rotary, read_rotary, sections_of


@register
@with_policies_of(projections)
@with_private_names_of_keras
class MultiHeadAttention(AttentionBase):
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
        qk_norm_epsilon: What that norm adds to the mean square.
        use_sinks: Gives each head a learned logit that joins the softmax and has no value, so a
            query's weights sum to less than 1.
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
        qk_norm_epsilon: float = NORM_EPSILON,
        use_sinks: bool = False,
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
            num_heads=checks.integer("num_heads", num_heads),
            uses_positions=rotary is not None or rotary_base is not None,
            use_sinks=use_sinks,
            **kwargs,
        )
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
        self.rotary = self._rotary = read_rotary(rotary, self.rotary_base, self.key_dim)
        self._has_sinks = bool(use_sinks)
        self.qk_norm = checks.flag("qk_norm", qk_norm)
        self._norm_epsilon = checks.positive("qk_norm_epsilon", qk_norm_epsilon)
        self._output_axes = read_output_shape(output_shape)
        self._options = WeightOptions(
            kernel=(kernel_initializer, kernel_regularizer, kernel_constraint),
            bias=(bias_initializer, bias_regularizer, bias_constraint),
        )
        self._activity_penalty = keras.regularizers.get(activity_regularizer)
        self.attention_axes = axes.check_axes(attention_axes)
        self.use_gate = self._is_gated = checks.flag("use_gate", use_gate)
        self.keras_masks = checks.flag("keras_masks", keras_masks)
        self._like_keras = LikeKeras(self.attention_axes, self.num_heads, sections_of(self._rotary))

    # Unlike attributes, these two hide no class attribute that a subclass has by the same name.

    @functools.cached_property
    def use_sinks(self) -> bool:
        return self._has_sinks

    @functools.cached_property
    def qk_norm_epsilon(self) -> float:
        return self._norm_epsilon

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        shapes = self._like_keras.build(self, query_shape, value_shape, key_shape)
        query_width, value_width, key_width = self._like_keras.widths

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
            norm = self.key_dim, self._norm_epsilon
            self.query_norm = HeadNorm(*norm, dtype=self.dtype_policy, name="query_norm")
            self.key_norm = HeadNorm(*norm, dtype=self.dtype_policy, name="key_norm")
        super().build(*shapes)

    def project_query(self, query: Tensor, positions: Tensor) -> Tensor:
        query = self._to_heads(self.query_dense, query)
        query = self.query_norm(query) if self.qk_norm else query
        return query if self._rotary is None else self._rotary(query, positions)

    def project_memory(
        self, key: Tensor, value: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        key = self._to_heads(self.key_dense, key)
        key = self.key_norm(key) if self.qk_norm else key
        key = key if self._rotary is None else self._rotary(key, positions)
        return key, self._to_heads(self.value_dense, value)

    def project_output(self, mix: Tensor, query: Tensor) -> Tensor:
        if self._is_gated:
            mix = mix * self._to_heads(projections(self)["gate"], query)
        return project_by_example(self.output_dense, swap_heads_and_length(mix))

    def _to_heads(self, dense: Any, x: Tensor) -> Tensor:
        """To (batch, heads, length, width). A projection may have a dtype policy of its own."""
        return swap_heads_and_length(ops.cast(project_by_example(dense, x), self.compute_dtype))

    # The rest lets it take the place of Keras's layer.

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
        """As `AttentionBase.call`. Inputs may also be grids, with more than one length."""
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
        if self.keras_masks or len(query.shape) > 3:
            return self._like_keras.call(self, asked, memory)
        return super().call(**asked.by_name(), **memory._asdict())

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        asked, memory = split_arguments(self.call, args, kwargs)
        if not self.keras_masks and len(asked.query.shape) <= 3:
            return super().compute_output_spec(*args, **kwargs)
        self._like_keras.check(self, asked, memory)
        return output_spec(
            self, asked._replace(query_mask=None) if self.keras_masks else asked, memory
        )

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None
    ) -> Shape:
        self._like_keras.as_sequences(self, query_shape, value_shape, key_shape)
        leading = output_batch(query_shape, value_shape), *query_shape[1:-1]
        return (*leading, *(self._output_axes or query_shape[-1:]))

    def compute_weights_shape(self, query_shape: Shape, value_shape: Shape) -> Shape:
        if not axes.is_grid(query_shape):
            return super().compute_weights_shape(query_shape, value_shape)
        like_keras = self._like_keras
        return axes.grid_weights_shape(like_keras.axes, like_keras.heads, query_shape, value_shape)

    def get_config(self) -> dict[str, Any]:
        names = (
            *("num_heads", "key_dim", "value_dim", "use_bias", "num_key_value_heads"),
            *("rotary_base", "qk_norm", "soft_cap", "sliding_window"),
        )
        config = super().get_config()
        if self._rotary and not self.rotary_base:
            config["rotary"] = keras.saving.serialize_keras_object(self._rotary)
        # Not every subclass takes these, and one that does not must not be handed them.
        optional = {
            "attention_axes": self._like_keras.axes,
            "use_gate": self._is_gated,
            "qk_norm_epsilon": None if self._norm_epsilon == NORM_EPSILON else self._norm_epsilon,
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
