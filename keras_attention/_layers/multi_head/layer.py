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
    """Multi-head attention, the attention layer of the Transformer.

        headᵢ = softmax((query·Qᵢ)(key·Kᵢ)ᵀ / √key_dim) · (value·Vᵢ)
        output = Σ headᵢ·Oᵢ

    It is from Vaswani et al. (2017, section 3.2.2). Call it as `layer(query, value)`, or as
    `layer(x, x)` for self-attention.

    It can replace `keras.layers.MultiHeadAttention`: it has the same arguments and weights, and
    loads that layer's configs and weight files. It adds a key-value cache, rotary embedding,
    grouped-query attention and linear memory for long sequences.

    The projections Q, K, V and O are the sublayers `query_dense`, `key_dense`, `value_dense` and
    `output_dense`. They support LoRA and `quantize`.

    Args:
        num_heads: The number of query heads.
        key_dim: The width of each head's queries and keys.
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
        use_sinks: Whether each head gets an attention sink: a learned logit that takes part in the
            softmax but has no value. A query's weights then sum to less than 1.
        soft_cap: A number c that bounds the scores: each scaled score s becomes c·tanh(s/c).
        sliding_window: A number w. Each query then attends only to the keys that are at most w - 1
            positions away from it.
        position_bias: A `PositionBias` such as `ALiBi`, or a list of them. Each adds a bias to the
            scaled scores.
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
        **kwargs: Standard layer arguments, such as `name` and `dtype`.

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

    # These two are properties, because an attribute would hide a subclass's own of the same name.

    @functools.cached_property
    def use_sinks(self) -> bool:
        """Whether each head has an attention sink. The sinks' logits are in `sinks.logits`."""
        return self._has_sinks

    @functools.cached_property
    def qk_norm_epsilon(self) -> float:
        """The small number that `qk_norm` adds to the mean square, to avoid dividing by zero."""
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
        """Projects to (batch, heads, length, width). It casts, as `dense` may use another dtype."""
        return swap_heads_and_length(ops.cast(project_by_example(dense, x), self.compute_dtype))

    # The methods below let this layer replace Keras's.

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
        """Computes multi-head attention from `query` to `key` and `value`.

        The shapes below are for sequences. The inputs may also be grids, such as
        (batch, rows, columns, width). The padding masks then have the grid's shape without the
        width. The attention weights have the axes of the query's grid and of the key's, as in
        Keras's layer.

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
                The shape is (batch, heads, queries, keys), where any axis may have size 1.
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
                `(output, weights)`. The attention weights are taken before dropout, and their shape
                is (batch, heads, queries, keys). For one decoder step, neither result has a queries
                axis.
        """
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
        # These are saved only when set, because a subclass's constructor may not accept them.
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
