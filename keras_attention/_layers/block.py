"""The Transformer's block: attention and a feed-forward network, each with a residual."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.failures import nan_on_failure
from keras_attention._arguments.segments import is_pair
from keras_attention._backend.keras_private import deserialize_part, get_keras_mask
from keras_attention._backend.modes import on_tensorflow
from keras_attention._backend.portable import select
from keras_attention._backend.tensors import Shape, Tensor, constant, static_shape
from keras_attention._base.attention_base import AttentionBase
from keras_attention._base.layer import freeze_parts, register, weights_spec
from keras_attention._base.one_sequence import OneSequenceLayer
from keras_attention._base.padding.handing import with_mask
from keras_attention._base.projection import (
    WithProjections,
    own_policy,
)
from keras_attention._base.weight_options import WeightOptions
from keras_attention._layers.hashed_dropout import HashedDropout


@register
class TransformerBlock(WithProjections, OneSequenceLayer):
    """One block of a Transformer's encoder or decoder.

        x = x + attention(norm(x))
        x = x + cross_attention(norm(x), memory)
        x = x + activation(norm(x)·H)·O

    It is from Vaswani et al. (2017, section 3.1), with each norm before its branch (Xiong et al.,
    2020). Call it as `block(x)`, or as `block(x, memory)` if it has a `cross_attention`.

    The block renames its attention layers to `self` and `cross`, so their maps are `block/self` and
    `block/cross`. The projections are the sublayers `hidden_dense` (H), `gate_dense` and
    `output_dense` (O). They support LoRA and `quantize`.

    Args:
        attention: The self-attention: a layer that derives from `AttentionBase`, such as
            `MultiHeadAttention(4)`. It may also be a causal layer of one sequence that has
            `init_cache` and `step`, such as `LinearAttention`.
        hidden_dim: The width of the feed-forward network. The default is 4 × the input's width.
        cross_attention: A layer that derives from `AttentionBase`, which attends to `memory`.
        causal: Whether the self-attention hides later positions. The default is True if there is a
            `cross_attention`, or if `attention` is always causal, and otherwise False.
        dropout: The fraction of each branch's output that is dropped in training. To drop attention
            weights too, give the attention layer its own `dropout`.
        activation: The activation of the feed-forward network.
        gated: Whether the feed-forward network is (activation(x·G) · x·H)·O (Shazeer, 2020). With
            `activation="silu"`, that is SwiGLU.
        norm: `"layer"` for layer normalization, or `"rms"` for RMS normalization.
        norm_first: Whether each norm comes before its branch. Otherwise it follows the sum, as in
            the paper of 2017.
        epsilon: The small number that the norms add to the variance or the mean square.
        use_bias: Whether the feed-forward network and the layer norms have biases.
        seed: The random seed for dropout.
        **kwargs: `find_masks`, which `AttentionBase` describes, and standard layer arguments such
            as `name`.

    Examples:
        >>> source, target = np.ones((2, 7, 16)), np.ones((2, 5, 16))
        >>> memory = ka.TransformerBlock(ka.MultiHeadAttention(4))(source)
        >>> own, cross = ka.MultiHeadAttention(4), ka.MultiHeadAttention(4)
        >>> tuple(ka.TransformerBlock(own, cross_attention=cross)(target, memory).shape)
        (2, 5, 16)
    """

    def __init__(
        self,
        attention: Any,
        hidden_dim: int | None = None,
        *,
        cross_attention: Any = None,
        causal: bool | None = None,
        dropout: float = 0.0,
        activation: Any = "gelu",
        gated: bool = False,
        norm: str = "layer",
        norm_first: bool = True,
        epsilon: float = 1e-5,
        use_bias: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if cross_attention is attention is not None:
            checks.refuse("cross_attention", "be another layer than `attention`", cross_attention)
        self.attention = self._adopt("attention", attention, "self")
        self.cross_attention = None
        if cross_attention is not None:
            self.cross_attention = self._adopt("cross_attention", cross_attention, "cross")
        is_always_causal = not isinstance(self.attention, AttentionBase)
        causal = is_always_causal or cross_attention is not None if causal is None else causal
        self.causal = checks.flag("causal", causal)
        if is_always_causal and not causal:
            rule = f"be left out, as {type(self.attention).__name__} never reads later positions"
            checks.refuse("causal", rule, causal)
        self.hidden_dim = checks.optional_integer("hidden_dim", hidden_dim)
        self.dropout = checks.rate("dropout", dropout)
        self.activation = keras.activations.get(activation)
        self.gated = checks.flag("gated", gated)
        self.norm = checks.choice("norm", norm, ("layer", "rms"))
        self.norm_first = checks.flag("norm_first", norm_first)
        self.epsilon = checks.positive("epsilon", epsilon)
        self.use_bias = checks.flag("use_bias", use_bias)
        self._options = WeightOptions(
            kernel=("glorot_uniform", None, None), bias=("zeros", None, None)
        )
        self.drop = HashedDropout(dropout, seed=seed, name="drop", dtype=own_policy(self, "drop"))

    def _adopt(self, argument: str, given: Any, name: str) -> Any:
        """Checks and names an attention layer, or loads its config, which knows if it is frozen."""
        with keras.name_scope(self.name):  # or all loaded blocks' weights would have the same paths
            layer = deserialize_part(given) if isinstance(given, dict) else given
        is_own_step = isinstance(layer, keras.Layer) and hasattr(layer, "init_cache")
        if not (isinstance(layer, AttentionBase) or (is_own_step and name == "self")):
            rule = "be a layer that derives from `AttentionBase`, such as `ka.MultiHeadAttention`"
            checks.refuse(argument, rule, given)
        if getattr(layer, "keras_masks", False):
            checks.refuse("keras_masks", "be False in a block, which keeps padding out", True)
        layer.name = name
        if layer is given and not self.trainable:
            layer.trainable = False
        return layer

    def build(self, x_shape: Shape, memory_shape: Shape | None = None) -> None:
        super().build(x_shape)
        self._check_memory(x_shape, memory_shape)
        width, hidden = self._width, self.hidden_dim or 4 * self._width

        def norm(name: str) -> Any:
            if self.norm == "rms":
                return self._rms_norm(name, width, self.epsilon)
            options = {"name": name, "dtype": own_policy(self, name), "center": self.use_bias}
            layer = keras.layers.LayerNormalization(epsilon=self.epsilon, **options)
            layer.build((None, None, width))
            return layer

        def dense(name: str, source: Any, target: Any, activation: Any = None) -> Any:
            return self._projection(name, (source,), (target,), activation=activation)

        # These attribute names, in this order, are the layout of saved files.
        build_to_fit(self.attention, *self._of_self_attention(x_shape))
        self.attention_norm = norm("self_norm")
        if self.cross_attention is not None:
            build_to_fit(self.cross_attention, x_shape, memory_shape)
            self.cross_attention_norm = norm("cross_norm")
        self.feed_forward_norm = norm("feed_forward_norm")
        activation = gelu if self.activation is keras.activations.gelu else self.activation
        if self.gated:
            self.gate_dense = dense("gate", width, hidden, activation)
        self.hidden_dense = dense("hidden", width, hidden, None if self.gated else activation)
        self.output_dense = dense("output", hidden, width)
        freeze_parts(self, but=[self.attention, self.cross_attention])

    @nan_on_failure
    def call(
        self,
        x: Tensor,
        memory: Tensor | None = None,
        mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        segment_ids: Any = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        """Runs the block on a sequence.

        Args:
            x: (batch, length, width).
            memory: The sequence that `cross_attention` attends to, (batch, keys, width).
            mask: (batch, length), False at padding. The default is the Keras mask of `x`.
            memory_mask: (batch, keys), False at padding. The default is the Keras mask of `memory`.
            segment_ids: For packed sequences: integers of shape (batch, length). With a `memory`,
                pass the pair `(ids, memory_ids)`.
            return_attention_scores: Whether to return the attention weights too.
            training: Whether to apply dropout.

        Returns:
            The output, with the shape and the mask of `x`. With `return_attention_scores=True`, a
                tuple of the output, the self-attention's weights and any cross-attention's.
        """
        mask = self._check_call(x, mask, segment_ids, memory=memory, memory_mask=memory_mask)
        y, mask = inputs.read_sequence(x, mask, self.compute_dtype)
        if mask is not None:
            # Padding may hold NaN. A norm would divide zeros by √epsilon, which int8 cannot hold.
            signs = ops.convert_to_tensor((-1.0) ** np.arange(self._width), self.compute_dtype)
            y = select(ops.expand_dims(mask, 2), y, signs)
        weights: list[Tensor] = []

        def attend(layer: Any, query: Tensor, *value: Tensor, **options: Any) -> Tensor:
            # A user's `call` need not take masks by name, nor an option that is not in use.
            options["return_attention_scores"] = return_attention_scores or None
            used = {name: option for name, option in options.items() if option is not None}
            output = layer(carrying(query, mask), *value, training=training, **used)
            weights.extend(output[1:] if return_attention_scores else ())
            return output[0] if return_attention_scores else output

        def attend_to_itself(y: Tensor) -> Tensor:
            ids = segment_ids[0] if is_pair(segment_ids) else segment_ids
            causal = True if self.causal and isinstance(self.attention, AttentionBase) else None
            return attend(self.attention, y, segment_ids=ids, use_causal_mask=causal)

        def attend_to_memory(y: Tensor) -> Tensor:
            value = carrying(memory, memory_mask)
            return attend(self.cross_attention, y, value, segment_ids=segment_ids)

        y = self._add(y, attend_to_itself, self.attention_norm, training)
        if memory is not None:
            y = self._add(y, attend_to_memory, self.cross_attention_norm, training)
        y = self._add(y, self._feed_forward, self.feed_forward_norm, training)
        y = inputs.shaped_like(x, y, mask)
        return (y, *weights) if return_attention_scores else y

    def _add(self, x: Tensor, branch: Any, norm: Any, training: bool | None) -> Tensor:
        """x plus a branch. The sublayers may have other dtypes than the block."""
        y = self.drop(branch(norm(x) if self.norm_first else x), training=training)
        y = x + ops.cast(y, self.compute_dtype)
        return y if self.norm_first else ops.cast(norm(y), self.compute_dtype)

    def _feed_forward(self, x: Tensor) -> Tensor:
        hidden = self.hidden_dense(x)
        return self.output_dense(ops.multiply(self.gate_dense(x), hidden) if self.gated else hidden)

    def _of_self_attention(self, shape: Shape) -> list[Shape]:
        """The shapes of its inputs: a query and a value, or one sequence."""
        return [shape, shape] if isinstance(self.attention, AttentionBase) else [shape]

    def _check_memory(self, x: Shape, memory: Shape | None) -> None:
        if (memory is None) != (self.cross_attention is None):
            rule = "be given if the block has a `cross_attention`, and only then"
            checks.refuse("memory", rule, memory)
        if memory is not None:
            inputs.check_sequence("memory", memory)
            inputs.check_batch("memory", memory, "x", x)

    def _check_call(
        self, x: Tensor, mask: Any, segment_ids: Any = None, *_: Any, **given: Any
    ) -> Any:
        memory = None if given.get("memory") is None else static_shape(given["memory"])
        self._check_memory(static_shape(x), memory)
        if memory is not None:
            inputs.check_padding_mask("memory_mask", given.get("memory_mask"), memory)
            if segment_ids is not None and not is_pair(segment_ids):
                checks.refuse("segment_ids", "be the pair `(ids, memory_ids)`", type(segment_ids))
        return super()._check_call(x, mask, segment_ids if memory is None else None)

    def _weights_specs(self, x: Tensor, given: dict[str, Any]) -> list[Tensor]:
        own = weights_spec(self.attention, *self._of_self_attention(x.shape))
        memory = given.get("memory")
        if memory is None:
            return [own]
        return [own, weights_spec(self.cross_attention, x.shape, memory.shape)]

    def get_config(self) -> dict[str, Any]:
        own = {"activation": keras.activations.serialize(self.activation), "seed": self.drop.seed}
        return {**super().get_config(), **own}


def gelu(x: Tensor) -> Tensor:
    """TensorFlow's own uses erfc, which ONNX lacks. LiteRT knows this spelling as its GELU."""
    half, root, one = (constant(number, x) for number in (0.5, 0.5**0.5, 1.0))
    return (x * half) * (ops.erf(x * root) + one) if on_tensorflow() else ops.gelu(x, False)


def carrying(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None or mask is get_keras_mask(x) else with_mask(x, mask)


def build_to_fit(attention: Any, *shapes: Any) -> None:
    """Builds an attention layer, and checks that its output can be added to its first input."""
    if not attention.built:
        attention.build(*shapes)
    made = attention.compute_output_spec(*map(keras.KerasTensor, shapes)).shape[2:]
    width = shapes[0][-1]
    if made != (width,):
        raise ValueError(
            f"{type(attention).__name__} gives vectors of shape {made}, which the block cannot add "
            f"to its input of width {width}. Leave out the layer's `output_shape`. If it has no "
            f"output projection, project the memory first, with `Dense({width})`."
        )
