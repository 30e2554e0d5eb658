"""Linear attention as a layer."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.failures import nan_on_failure
from keras_attention._arguments.segments import document_starts
from keras_attention._backend.tensors import (
    Shape,
    Tensor,
    constant,
    dynamic_shape,
    static_shape,
    wide_dtype,
)
from keras_attention._base.layer import (
    freeze_parts,
    register,
    require_built,
)
from keras_attention._base.one_sequence import OneSequenceLayer
from keras_attention._base.projection import (
    NORM_EPSILON,
    WithProjections,
    read_output_shape,
)
from keras_attention._base.weight_options import WeightOptions
from keras_attention._core.linear.attention import as_terms, mix, weights_of
from keras_attention._core.linear.recurrence import Terms
from keras_attention._core.masks import clear_padding
from keras_attention._hooks.tap import tappable
from keras_attention._layers.linear.convolution import convolve

Cache = tuple[Tensor, ...]  # the state, then the last queries, keys and values before convolution
FIRST_SPANS = (1000, 10)  # how far back the first and the last head remember before training


@register
class LinearAttention(WithProjections, OneSequenceLayer):
    """Causal self-attention whose time and memory grow linearly with the sequence's length.

    Each head sums up the past in a state matrix of fixed size, so the cache does not grow during
    generation. With the default arguments, the layer is Gated DeltaNet
    (Yang, Kautz and Hatamizadeh, 2024). Each head computes:

        q, k, v = silu(convolution(projections of x)), with q and k scaled to length 1
        log_decay = -exp(log_rate) · softplus(x·D + decay_bias),  β = sigmoid(x·B)
        head = rms_norm(ka.ops.linear_attention(q, k, v, …)) · silu(x·G)
        output = Σ headᵢ·Oᵢ

    Call it on a single sequence, as `layer(x)`.

    The projections are the sublayers `query_dense`, `key_dense`, `value_dense`, `decay_dense` (D),
    `beta_dense` (B), `gate_dense` (G) and `output_dense` (O). They have no biases, and all support
    LoRA and `quantize`.

    Args:
        num_heads: The number of value heads. Each has a state of `key_dim` × `value_dim` numbers.
        key_dim: The width of each head's queries and keys.
        value_dim: The width of each head's values. The default is `key_dim`.
        decay: How the state forgets. `"head"` gives each head one decay rate, and `"channel"` gives
            each key feature its own. With `None`, the state does not decay.
        delta_rule: Whether a write replaces the value that the state holds for its key. Otherwise
            the write is added to that value, and β is 1.
        conv_size: The kernel size of the causal convolution, or `None` for no convolution.
        num_key_heads: The number of query and key heads, which must divide `num_heads`. Consecutive
            value heads share one. The default is `num_heads`.
        use_gate: Whether the gate silu(x·G) multiplies each head's output.
        scale: How the normalized queries are scaled. `True` divides them by the square root of
            `key_dim`, and `False` leaves them unscaled. A positive number multiplies them.
        output_shape: The width of the output, or a tuple that gives its last axes. The default is
            the input's width.
        kernel_initializer: The initializer of the projections' kernels.
        kernel_regularizer: The regularizer of the projections' kernels.
        kernel_constraint: The constraint on the projections' kernels.
        **kwargs: `find_masks`, which `AttentionBase` describes, and standard layer arguments such
            as `name`.

    Examples:
        >>> layer, x = ka.LinearAttention(num_heads=4, key_dim=16), np.ones((2, 5, 64))
        >>> tuple(layer(x).shape)
        (2, 5, 64)
        >>> output, cache = layer.step(x, layer.init_cache(batch_size=2))
        >>> tuple(cache[0].shape)
        (2, 4, 16, 16)
    """

    causal = True

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        value_dim: int | None = None,
        *,
        decay: str | None = "head",
        delta_rule: bool = True,
        conv_size: int | None = 4,
        num_key_heads: int | None = None,
        use_gate: bool = True,
        scale: bool | float = True,
        output_shape: int | Sequence[int] | None = None,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = checks.integer("num_heads", num_heads)
        self.key_dim = checks.integer("key_dim", key_dim)
        self.value_dim = checks.optional_integer("value_dim", value_dim) or self.key_dim
        if decay not in ("head", "channel", None):
            checks.refuse("decay", 'be "head", "channel" or None', decay)
        self.decay = decay
        self.delta_rule = checks.flag("delta_rule", delta_rule)
        self.conv_size = checks.optional_integer("conv_size", conv_size)
        if self.conv_size == 1:
            checks.refuse("conv_size", "be at least 2, or None for no convolution", conv_size)
        self.num_key_heads = (
            checks.optional_integer("num_key_heads", num_key_heads) or self.num_heads
        )
        if self.num_heads % self.num_key_heads:
            checks.refuse("num_key_heads", f"divide `num_heads`, {num_heads}", num_key_heads)
        self.use_gate = checks.flag("use_gate", use_gate)
        self.scale = checks.scale(scale)
        self._output_axes = read_output_shape(output_shape)
        self._options = WeightOptions(
            kernel=(kernel_initializer, kernel_regularizer, kernel_constraint)
        )

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        heads = self.num_heads
        of_queries, of_keys, of_values = self._head_shapes()
        of_decay = (heads, self.key_dim if self.decay == "channel" else 1)

        def projection(name: str, target: Any, source: Any = (self._width,)) -> Any:
            return self._projection(name, source, target)

        def convolution(name: str, shape: tuple[int, int]) -> Any:
            limit = (self.conv_size or 1) ** -0.5
            start = keras.initializers.RandomUniform(-limit, limit)
            return self.add_weight(shape=(self.conv_size, *shape), initializer=start, name=name)

        # These weights, in this order, and these attribute names are the layout of saved files.
        if self.conv_size:
            self.query_conv = convolution("query_conv", of_queries)
            self.key_conv = convolution("key_conv", of_keys)
            self.value_conv = convolution("value_conv", of_values)
        if self.decay:
            self.log_rate = self.add_weight(shape=(heads,), initializer="zeros", name="log_rate")
            self.decay_bias = self.add_weight(
                shape=of_decay, initializer=spread_of_spans, name="decay_bias"
            )
        self.query_dense = projection("query", of_queries)
        self.key_dense = projection("key", of_keys)
        self.value_dense = projection("value", of_values)
        if self.decay:
            self.decay_dense = projection("decay", of_decay)
        if self.delta_rule:
            self.beta_dense = projection("beta", (heads,))
        if self.use_gate:
            self.gate_dense = projection("gate", of_values)
        self.norm = self._rms_norm("norm", self.value_dim)
        output_axes = tuple(self._output_axes) or (self._width,)
        self.output_dense = projection("attention_output", output_axes, source=of_values)
        freeze_parts(self)

    @tappable
    @nan_on_failure
    def call(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        segment_ids: Tensor | None = None,
        return_attention_scores: bool = False,
    ) -> Any:
        """Computes the output at each position from that position and the earlier ones.

        Args:
            x: (batch, length, width).
            mask: (batch, length), False at padding. The default is the Keras mask of `x`. A padded
                position leaves the state unchanged and gets an output of zeros.
            segment_ids: For packed sequences: integers of shape (batch, length). The state and the
                convolution restart wherever the id changes.
            return_attention_scores: Whether to return the attention weights too.

        Returns:
            The output, (batch, length, width). With `return_attention_scores=True`, the pair
                `(output, weights)`. The weights are (batch, heads, length, length), and weights · v
                is each head's result before the norm. They may be negative, and a row need not sum
                to 1.
        """
        mask = self._check_call(x, mask, segment_ids)
        dense, mask = inputs.read_sequence(x, mask, self.compute_dtype)
        batch, length, _ = dynamic_shape(dense)
        starts = None if segment_ids is None else document_starts(segment_ids, mask, batch, length)
        output, _, terms = self._advance(dense, self._empty_cache(batch), mask, starts)
        output = inputs.shaped_like(x, output, mask)
        return (output, weights_of(terms, self.delta_rule)) if return_attention_scores else output

    def init_cache(self, batch_size: Tensor, max_length: Tensor | None = None) -> Cache:
        """Creates an empty cache for `step`. The layer must be built.

        Args:
            batch_size: The number of sequences.
            max_length: Ignored, because this cache never fills.

        Returns:
            A tuple of tensors. The first is the state, (batch, heads, key_dim, value_dim). If the
                layer has a convolution, the last few projected queries, keys and values follow.
        """
        require_built(self, "init_cache", batch_size)
        return self._empty_cache(checks.integer_or_tensor("batch_size", batch_size, minimum=0))

    @nan_on_failure
    def step(self, x: Tensor, cache: Cache, mask: Tensor | None = None) -> tuple[Tensor, Cache]:
        """Computes the outputs for the next positions, continuing from a cache.

        Args:
            x: The new positions: (batch, steps, width), or (batch, width) for a single one.
            cache: The cache from `init_cache`, or from the previous `step`. It is not modified.
            mask: (batch, steps), False at padding. The default is the Keras mask of `x`.

        Returns:
            The pair `(output, cache)`, with the updated cache.
        """
        require_built(self, "step", x, cache, mask)
        inputs.check_dense("x", x)
        shape, mask = static_shape(x), self._check_call(x, mask, None, or_one_step=True)
        inputs.check_states("cache", cache, self._cache_shapes(shape[0]))
        dense, mask = inputs.read_sequence(x, mask, self.compute_dtype)
        cache = tuple(ops.convert_to_tensor(part, wide_dtype(self.compute_dtype)) for part in cache)
        output, cache, _ = self._advance(dense, cache, mask, None)
        return inputs.shaped_like(x, output, mask), cache

    def _advance(
        self, x: Tensor, cache: Cache, mask: Tensor | None, starts: Tensor | None
    ) -> tuple[Tensor, Cache, Terms]:
        """The output, the new cache, and the terms that the recurrence ran on."""
        x, (state, *earlier) = clear_padding(x, mask), cache
        heads = [
            self._wide(dense(x)) for dense in (self.query_dense, self.key_dense, self.value_dense)
        ]
        for i, recent in enumerate(earlier):
            kernel = (self.query_conv, self.key_conv, self.value_conv)[i]
            heads[i], earlier[i] = convolve(heads[i], recent, kernel, starts)
        query, key, value = map(silu, heads)
        factor = self.key_dim**-0.5 if self.scale is True else self.scale or 1.0
        query, key = with_length(factor, query), with_length(1.0, key)
        terms = as_terms(Terms(query, key, value, self._log_decay(x), self._beta(x)), mask, starts)

        mixed, state = mix(terms, state, self.delta_rule)
        mixed = ops.cast(self.norm(mixed), self.compute_dtype)
        if self.use_gate:
            mixed = mixed * silu(ops.cast(self.gate_dense(x), self.compute_dtype))
        output = ops.cast(self.output_dense(mixed), self.compute_dtype)
        return output, (state, *earlier), terms

    def _log_decay(self, x: Tensor) -> Tensor | None:
        if not self.decay:
            return None
        rate = ops.expand_dims(ops.exp(self._wide(self.log_rate)), 1)
        return -rate * ops.softplus(self._wide(self.decay_dense(x)) + self._wide(self.decay_bias))

    def _beta(self, x: Tensor) -> Tensor:
        if self.delta_rule:
            return ops.expand_dims(ops.sigmoid(self._wide(self.beta_dense(x))), 3)
        return ops.ones((*dynamic_shape(x)[:2], self.num_heads, 1), wide_dtype(self.compute_dtype))

    def _wide(self, x: Tensor) -> Tensor:
        """Casts to float32 or wider. The state needs that, as it sums over many positions."""
        return ops.cast(x, wide_dtype(self.compute_dtype))

    def _head_shapes(self) -> list[tuple[int, int]]:
        """The (heads, width) of the queries, of the keys and of the values."""
        of_keys = self.num_key_heads, self.key_dim
        return [of_keys, of_keys, (self.num_heads, self.value_dim)]

    def _cache_shapes(self, batch: Tensor) -> list[tuple[Any, ...]]:
        shapes = [(batch, self.num_heads, self.key_dim, self.value_dim)]
        if self.conv_size:
            shapes += [(batch, self.conv_size - 1, *shape) for shape in self._head_shapes()]
        return shapes

    def _empty_cache(self, batch: Tensor) -> Cache:
        dtype = wide_dtype(self.compute_dtype)
        return tuple(ops.zeros(shape, dtype) for shape in self._cache_shapes(batch))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:2], *(self._output_axes or input_shape[2:]))

    def compute_weights_shape(self, input_shape: Shape) -> Shape:
        """Returns the shape of the attention weights, for an input of this shape."""
        return (input_shape[0], self.num_heads, input_shape[1], input_shape[1])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "output_shape": tuple(self._output_axes) or None}


def silu(x: Tensor) -> Tensor:
    return x * ops.sigmoid(x)  # the gradient of TensorFlow's own takes twice as many passes


def with_length(length: float, x: Tensor) -> Tensor:
    squared = ops.sum(ops.square(x), axis=-1, keepdims=True)
    return x * (ops.rsqrt(squared + constant(NORM_EPSILON, x)) * constant(length, x))


def spread_of_spans(shape: tuple[int, int], dtype: str) -> Tensor:
    """Initializes `decay_bias` so that states fade to 1/e over a range of `FIRST_SPANS` steps."""
    spans = np.geomspace(*FIRST_SPANS, shape[0] * shape[1]).reshape(shape)
    return ops.convert_to_tensor(np.log(np.expm1(1 / spans)), dtype)
