"""The sublayers of `MultiHeadAttention`."""

import math
from typing import Any

from keras import ops

from keras_attention._core.tensors import Tensor, widen
from keras_attention._layers.layer import Layer, WeightOptions


class Projection(Layer):
    """(batch, length, *source) to (batch, length, *target), by one two-dimensional product.

    Its weights have the shapes and order of those in `keras.layers.MultiHeadAttention`.
    """

    def __init__(
        self,
        source: tuple[int, ...],
        target: tuple[int, ...],
        use_bias: bool,
        options: WeightOptions,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._source, self._target = source, target
        self._use_bias, self._options = use_bias, options

    def build(self, input_shape: Any = None) -> None:
        shape = (*self._source, *self._target)
        self.kernel = self._options.add(self, "kernel", shape, input_axes=len(self._source))
        self.bias = self._options.add(self, "bias", tuple(self._target)) if self._use_bias else None

    def call(self, x: Tensor) -> Tensor:
        batch, length = ops.shape(x)[:2]
        width = math.prod(self._source)
        kernel = ops.reshape(ops.cast(self.kernel, self.compute_dtype), (width, -1))
        y = ops.matmul(ops.reshape(x, (batch * length, width)), kernel)
        if self._use_bias:
            y = ops.add(y, ops.reshape(ops.cast(self.bias, self.compute_dtype), (-1,)))
        return ops.reshape(y, (batch, length, *self._target))


class HeadNorm(Layer):
    """RMS normalization of each head's vectors, with one gain that the heads share."""

    EPSILON = 1e-6

    def build(self, input_shape: Any) -> None:
        self.gain = self.add_weight(shape=input_shape[-1:], initializer="ones", name="gain")

    def call(self, x: Tensor) -> Tensor:
        x = widen(x)
        x = x * ops.rsqrt(ops.mean(ops.square(x), axis=-1, keepdims=True) + self.EPSILON)
        return ops.cast(x * ops.cast(self.gain, self._score_dtype), self.compute_dtype)
