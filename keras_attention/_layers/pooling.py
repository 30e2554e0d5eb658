"""Attention pooling."""

from typing import Any

import keras
from keras import ops

from keras_attention._core import checks
from keras_attention._core.dropout import Dropout
from keras_attention._core.masks import Band, Masks, clear_padding, per_key
from keras_attention._core.tensors import Shape, Tensor, project, widen
from keras_attention._core.weights import weigh_and_mix
from keras_attention._layers import inputs as arguments
from keras_attention._layers import recording
from keras_attention._layers.layer import Layer, WeightOptions, register


@register
class AttentionPooling(Layer):
    """A weighted average over steps, scored by vᵀ tanh(kU + b) (Yang et al., 2016).

    It takes (batch, steps, width) to (batch, width). Its weights are U (width, units), b (units,)
    and v (units,).

    Args:
        units: The width of the tanh; the input's width by default.
        dropout: The share of weights that is dropped in training.
        seed: Seeds dropout.

    Example:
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
        self._set_seed(seed, draws=self.dropout > 0)
        self._options = WeightOptions(locals())

    def build(self, input_shape: Any) -> None:
        arguments.check_sequence("inputs", input_shape)
        width = input_shape[-1]
        units = self.units or width
        self.kernel = self._options.add(self, "kernel", (width, units))
        self.bias = self._options.add(self, "bias", (units,))
        self.score_vector = self._options.add(self, "score_vector", (units,))

    def call(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        self._check_call(inputs, mask)
        x, mask = arguments.read_sequence(inputs, mask, self.compute_dtype)
        keep = recording.offer(self, lambda: x.shape[:2])
        x = ops.expand_dims(clear_padding(x, mask), 1)
        kernel, bias, vector = (
            ops.cast(w, self._score_dtype) for w in (self.kernel, self.bias, self.score_vector)
        )
        scores = ops.sum(ops.tanh(project(widen(x), kernel) + bias) * vector, axis=-1)
        scores = ops.expand_dims(scores, 2)  # (batch, one head, one query, steps)
        masks = Masks(key=per_key(mask))
        dropout = None
        if self.dropout and training:
            dropout = Dropout.draw(self.dropout, self._next_seed(), ops.shape(scores))
        mix, weights = weigh_and_mix(scores, x, masks, Band(), None, dropout)
        if keep:
            keep(weights[:, 0, 0])
        return (mix[:, 0, 0], weights[:, 0, 0]) if return_attention_scores else mix[:, 0, 0]

    def _check_call(self, inputs: Tensor, mask: Tensor | None) -> None:
        shape = tuple(inputs.shape)
        arguments.check_sequence("inputs", shape)
        arguments.check_width("inputs", shape, self.kernel.shape[0])
        arguments.check_padding_mask("mask", mask, shape)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None = None) -> None:
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], input_shape[-1])

    def compute_output_spec(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        self._check_call(inputs, mask)
        output = keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)
        weights = keras.KerasTensor(inputs.shape[:2], self._score_dtype)
        return (output, weights) if return_attention_scores else output

    def get_config(self) -> dict[str, Any]:
        own = {"units": self.units, "dropout": self.dropout, "seed": self.seed}
        return {**super().get_config(), **own, **self._options.get_config()}
