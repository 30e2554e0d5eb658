"""Attention pooling."""

import math
from typing import Any

import keras
from keras import ops

from keras_attention._arguments import checks
from keras_attention._arguments import inputs as arguments
from keras_attention._arguments.axes import as_sequence
from keras_attention._arguments.failures import nan_on_failure
from keras_attention._arguments.options import by_name
from keras_attention._backend.portable import project
from keras_attention._backend.tensors import Shape, Tensor, wide_dtype, widen
from keras_attention._base.attend import Attend
from keras_attention._base.layer import register
from keras_attention._base.padding.layer import SequenceLayer
from keras_attention._base.seeds import draw_dropout, read_seed_option
from keras_attention._base.weight_options import WeightOptions
from keras_attention._core.masks import clear_padding
from keras_attention._core.modifiers import Mask
from keras_attention._core.scores import Additive
from keras_attention._hooks.tap import tappable


@register
class AttentionPooling(SequenceLayer):
    """Pools a sequence into one vector, by a weighted average with learned attention weights.

        output = softmax(vᵀ tanh(inputs·U + b)) · inputs

    It is from Yang et al. (2016, section 2.2). Use it where you would use global average pooling.
    The input is (batch, steps, width), or a grid such as (batch, rows, columns, width). The output
    is (batch, width).

    The layer's weights, in order, are U (width, units), b (units,) and v (units,).

    Args:
        units: The width of the hidden layer, which is the tanh in the equation. The default is the
            input's width.
        dropout: The fraction of the attention weights that is dropped in training.
        kernel_initializer: The initializer of U and v.
        bias_initializer: The initializer of b.
        kernel_regularizer: The regularizer of U and v.
        bias_regularizer: The regularizer of b.
        kernel_constraint: The constraint on U and v.
        bias_constraint: The constraint on b.
        seed: The random seed for dropout.
        **kwargs: `find_masks`, which `AttentionBase` describes, and standard layer arguments such
            as `name`.

    Examples:
        >>> layer = ka.AttentionPooling()
        >>> pooled, weights = layer(np.ones((2, 4, 8)), return_attention_scores=True)
        >>> tuple(pooled.shape), weights.numpy()[0].tolist()
        ((2, 8), [0.25, 0.25, 0.25, 0.25])
    """

    def __init__(
        self,
        units: int | None = None,
        *,
        dropout: float = 0.0,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = checks.optional_integer("units", units)
        self.dropout = checks.rate("dropout", dropout)
        self.seed, self.seed_generator = read_seed_option(seed, draws=self.dropout > 0)
        self._options = WeightOptions(
            kernel=(kernel_initializer, kernel_regularizer, kernel_constraint),
            bias=(bias_initializer, bias_regularizer, bias_constraint),
        )

    def build(self, input_shape: Any) -> None:
        arguments.check_sequence("inputs", as_sequence(input_shape))
        width = input_shape[-1]
        units = self.units or width
        self.kernel = self._options.add(self, "kernel", (width, units))
        self.bias = self._options.add(self, "bias", (units,))
        self.score_vector = self._options.add(self, "score_vector", (units,))

    @tappable
    @nan_on_failure
    def call(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        """Pools each example into one vector.

        Args:
            inputs: (batch, steps, width), or a grid such as (batch, rows, columns, width).
            mask: False at padding. It has the shape of `inputs` without the last axis. The default
                is the Keras mask of `inputs`.
            return_attention_scores: Whether to return the attention weights too.
            training: Whether to apply dropout.

        Returns:
            The output, (batch, width). With `return_attention_scores=True`, the pair
                `(output, weights)`. The attention weights have the shape of `inputs` without the
                last axis.
        """
        mask = arguments.mask_of(inputs, mask) if self.find_masks else mask
        self._check_call(inputs, mask)
        x, mask = arguments.read_sequence(inputs, mask, self.compute_dtype)
        batch, *grid, width = ops.shape(x)
        steps = math.prod(grid)
        x = ops.reshape(clear_padding(x, mask), (batch, 1, steps, width))
        shape = (batch, 1, 1, steps)
        attend = Attend(
            Additive(widen(self.score_vector)),
            modifiers=() if mask is None else (Mask(ops.reshape(mask, shape)),),
            dropout=draw_dropout(self.seed_generator, self.dropout if training else 0, shape),
        )
        query = ops.reshape(widen(self.bias), (1, 1, 1, -1))  # b is the one query
        mix, weights = attend(query, project(widen(x), self.kernel), x)
        pooled = mix[:, 0, 0]
        return (pooled, ops.reshape(weights, (batch, *grid))) if return_attention_scores else pooled

    def _check_call(self, inputs: Tensor, mask: Tensor | None) -> None:
        shape = tuple(inputs.shape)
        arguments.check_sequence("inputs", as_sequence(shape))
        arguments.check_width("inputs", shape, self.kernel.shape[0])
        arguments.check_padding_mask("mask", mask, shape)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None = None) -> None:
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], input_shape[-1])

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        given = by_name(type(self).call, args, kwargs)
        self._check_call(inputs := next(iter(given.values())), given.get("mask"))
        output = keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)
        weights = keras.KerasTensor(inputs.shape[:-1], wide_dtype(self.compute_dtype))
        return (output, weights) if given.get("return_attention_scores") else output
