"""Multi-head attention."""

import functools
from collections.abc import Sequence
from typing import Any

import keras

from keras_attention._arguments import axes, checks
from keras_attention._arguments.inputs import output_batch, read_widths
from keras_attention._arguments.options import by_name, with_signature_of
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
    WithProjections,
    project_by_example,
    read_output_shape,
)
from keras_attention._base.weight_options import WeightOptions
from keras_attention._core.heads import swap_heads_and_length
from keras_attention._hooks.tap import tappable
from keras_attention._layers.multi_head import like_keras
from keras_attention._layers.rotary import Rotary, read_rotary


@register
@with_private_names_of_keras
class MultiHeadAttention(WithProjections, AttentionBase):
    """Multi-head attention, the attention layer of the Transformer.

        headᵢ = softmax((query·Qᵢ)(key·Kᵢ)ᵀ / √key_dim) · (value·Vᵢ)
        output = Σ headᵢ·Oᵢ

    It is from Vaswani et al. (2017, section 3.2.2). Call it as `layer(query, value)`, or as
    `layer(x)` for self-attention.

    It can replace `keras.layers.MultiHeadAttention`: it has the same arguments and weights, and
    loads that layer's configs and weight files. It adds a key-value cache, rotary embedding,
    grouped-query attention and linear memory for long sequences.

    The projections Q, K, V and O are the sublayers `query_dense`, `key_dense`, `value_dense` and
    `output_dense`. They support LoRA and `quantize`.

    Args:
        num_heads: The number of query heads.
        key_dim: The width of each head's queries and keys. The default is the query's width divided
            by `num_heads`.
        value_dim: The width of each head's values. The default is `key_dim`.
        dropout: The fraction of the attention weights that is dropped in training.
        use_bias: Whether the projections have biases.
        output_shape: The width of the output, or a tuple that gives its last axes. The default is
            the query's width.
        attention_axes: For inputs of rank 4 or more, the axes to attend over. The default is every
            axis between the batch and the width. Positions along several axes are numbered row by
            row.
        use_gate: Whether to multiply each head's output by a gate. The gate is the sigmoid of a
            fifth projection, which reads the query.
        scale: How scores are scaled. `True` divides them by the square root of `key_dim`, and
            `False` leaves them unscaled. A positive number multiplies them. `"learned"` makes the
            factor a trainable weight.
        num_key_value_heads: The number of key and value heads, for grouped-query attention. It must
            divide `num_heads`, which is also the default. Consecutive query heads share one.
        rotary: A `Rotary`, which applies rotary position embedding to the queries and keys.
        rotary_base: A shorthand for `rotary=Rotary(rotary_base)`.
        qk_norm: Whether to apply RMS normalization to each head's queries and keys. It comes before
            any rotary embedding.
        qk_norm_epsilon: The small number that `qk_norm` adds to the mean square.
        implementation: `"plain"` builds the whole matrix of scores. `"tiled"` computes it in parts,
            so memory grows linearly with the length. `"auto"` chooses by the input's size.
        flash_attention: Keras's argument for choosing the implementation. `True` means
            `implementation="tiled"`, and `False` means `"plain"`.
        keras_masks: Whether to treat masks and padding as Keras's layer does. Use it for weights
            that were trained with that layer. `convert` turns it on.
        kernel_initializer: The initializer of the projections' kernels.
        bias_initializer: The initializer of the projections' biases.
        kernel_regularizer: The regularizer of the projections' kernels.
        bias_regularizer: The regularizer of the projections' biases.
        activity_regularizer: The regularizer of each projection's output, as in Keras's layer.
        kernel_constraint: The constraint on the projections' kernels.
        bias_constraint: The constraint on the projections' biases.
        seed: The random seed for dropout.
        **kwargs: `use_sinks`, `soft_cap`, `sliding_window` and `position_bias`, which
            `AttentionBase` describes, and standard layer arguments such as `name`.

    Examples:
        >>> layer, x = ka.MultiHeadAttention(num_heads=4), np.ones((2, 5, 64))
        >>> tuple(layer(x, use_causal_mask=True).shape)
        (2, 5, 64)
        >>> output, cache = layer.step(x, layer.init_cache(batch_size=2, max_length=10))
        >>> cache.index.numpy().tolist()
        [5, 5]
    """

    _erases_masks = True  # with `keras_masks`, as Keras's layer of this name does

    def __init__(
        self,
        num_heads: int,
        key_dim: int | None = None,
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
            implementation=read_flash(flash_attention, implementation),
            seed=seed,
            num_heads=checks.integer("num_heads", num_heads),
            uses_positions=rotary is not None or rotary_base is not None,
            **kwargs,
        )
        self.key_dim: Any = checks.optional_integer("key_dim", key_dim)  # or `build` sets it
        self.value_dim: Any = checks.optional_integer("value_dim", value_dim) or self.key_dim
        self.use_bias = checks.flag("use_bias", use_bias)
        self.num_key_value_heads = (
            checks.optional_integer("num_key_value_heads", num_key_value_heads) or self.num_heads
        )
        if self.num_heads % self.num_key_value_heads:
            rule = f"divide `num_heads`, {num_heads}"
            checks.refuse("num_key_value_heads", rule, num_key_value_heads)
        self.rotary_base = checks.optional_positive("rotary_base", rotary_base)
        self.rotary = read_rotary(rotary, self.rotary_base, self.key_dim)
        self.qk_norm = checks.flag("qk_norm", qk_norm)
        self.qk_norm_epsilon = checks.positive("qk_norm_epsilon", qk_norm_epsilon)
        self._output_axes = read_output_shape(output_shape)
        self._options = WeightOptions(
            kernel=(kernel_initializer, kernel_regularizer, kernel_constraint),
            bias=(bias_initializer, bias_regularizer, bias_constraint),
        )
        self._activity_penalty = keras.regularizers.get(activity_regularizer)
        self.attention_axes = axes.check_axes(attention_axes)
        self.use_gate = checks.flag("use_gate", use_gate)
        self.keras_masks = checks.flag("keras_masks", keras_masks)
        self.find_masks = self.find_masks and not self.keras_masks

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        shapes = like_keras.as_sequences(self, query_shape, value_shape, key_shape)
        query_width, value_width, key_width = read_widths(*shapes)
        if self.key_dim is None:
            if query_width % self.num_heads:
                rule = f"divide the query's width, {query_width}, unless you pass `key_dim`"
                checks.refuse("num_heads", rule, self.num_heads)
            self.key_dim = query_width // self.num_heads
            self.value_dim = self.value_dim or self.key_dim
            read_rotary(self.rotary, None, self.key_dim)

        # These attribute names, in this order, are the layout of Keras's weight files.
        projection = functools.partial(
            self._projection, activity_regularizer=self._activity_penalty
        )
        heads, shared = self.num_heads, self.num_key_value_heads
        self.query_dense = projection("query", (query_width,), (heads, self.key_dim))
        self.key_dense = projection("key", (key_width,), (shared, self.key_dim))
        if self.use_gate:
            gate = projection("gate", (query_width,), (heads, self.value_dim), activation="sigmoid")
            set_gate(self, gate)
        self.value_dense = projection("value", (value_width,), (shared, self.value_dim))
        self.output_dense = projection(
            "attention_output", (heads, self.value_dim), tuple(self._output_axes) or (query_width,)
        )
        if self.qk_norm:
            self.query_norm = self._rms_norm("query_norm", self.key_dim, self.qk_norm_epsilon)
            self.key_norm = self._rms_norm("key_norm", self.key_dim, self.qk_norm_epsilon)
        super().build(*shapes)

    def project_query(self, query: Tensor, positions: Tensor) -> Tensor:
        query = self._to_heads(self.query_dense, query)
        query = self.query_norm(query) if self.qk_norm else query
        return query if self.rotary is None else self.rotary(query, positions)

    def project_memory(
        self, key: Tensor, value: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        key = self._to_heads(self.key_dense, key)
        key = self.key_norm(key) if self.qk_norm else key
        key = key if self.rotary is None else self.rotary(key, positions)
        return key, self._to_heads(self.value_dense, value)

    def project_output(self, mix: Tensor, query: Tensor) -> Tensor:
        if self.use_gate:
            mix = mix * self._to_heads(projections(self)["gate"], query)
        return project_by_example(self.output_dense, swap_heads_and_length(mix))

    # The methods below let this layer replace Keras's.

    def _projections(self) -> dict[str, Any]:
        return projections(self)

    @tappable
    @with_signature_of(AttentionBase.call)
    def call(self, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Computes multi-head attention. It takes the arguments of `AttentionBase.call`.

        The inputs may also be grids, such as (batch, rows, columns, width). The padding masks then
        have the grid's shape without the width. The attention weights have the axes of the query's
        grid and of the key's, as in Keras's layer.
        """
        if not self.keras_masks and len(query.shape) <= 3:
            return super().call(query, *args, **kwargs)
        given = by_name(AttentionBase.call, (query, *args), kwargs)
        return like_keras.call(self, given, super().call)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        given = by_name(type(self).call, args, kwargs)
        if not self.keras_masks and len(given["query"].shape) <= 3:
            return super().compute_output_spec(*args, **kwargs)
        like_keras.check(self, given)
        return output_spec(self, given, None if self.keras_masks else given.get("query_mask"))

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape | None = None, key_shape: Shape | None = None
    ) -> Shape:
        value_shape = value_shape or query_shape
        like_keras.as_sequences(self, query_shape, value_shape, key_shape)
        leading = output_batch(query_shape, value_shape), *query_shape[1:-1]
        return (*leading, *(self._output_axes or query_shape[-1:]))

    def compute_weights_shape(self, query_shape: Shape, value_shape: Shape) -> Shape:
        if not axes.is_grid(query_shape):
            return super().compute_weights_shape(query_shape, value_shape)
        return axes.grid_weights_shape(
            self.attention_axes, self.num_heads, query_shape, value_shape
        )

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **({"rotary": None} if self.rotary_base else {}),
            "num_heads": self.num_heads,
            "activity_regularizer": keras.regularizers.serialize(self._activity_penalty),
            "output_shape": tuple(self._output_axes) or None,
        }


def read_flash(flash_attention: Any, implementation: str) -> str:
    if flash_attention is None:
        return implementation
    meant = "tiled" if checks.flag("flash_attention", flash_attention) else "plain"
    if implementation not in ("auto", meant):
        rule = f"be left out, as it means {meant!r} and `implementation` is {implementation!r}"
        checks.refuse("flash_attention", rule, flash_attention)
    return meant
