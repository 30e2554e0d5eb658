"""The `scale` argument, which means the same on every layer."""

import math
from typing import Any

import keras
from keras import ops

from keras_attention._arguments.checks import is_number, refuse
from keras_attention._backend.tensors import Tensor, wide_dtype
from keras_attention._base.layer import BaseLayer


def check_scale(scale: Any) -> bool | float | str:
    if isinstance(scale, bool) or (isinstance(scale, str) and scale == "learned"):
        return scale
    if not is_number(scale) or scale <= 0:
        refuse("scale", 'be True, False, a positive number or "learned"', scale)
    return float(scale)


class LearnedScale(BaseLayer):
    """A trainable factor, stored as its logarithm so that it stays positive.

    It is a sublayer because Keras lists a layer's own weights before its sublayers', and this
    one must come last.
    """

    def __init__(self, start: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._start = start
        self.build()

    def build(self, input_shape: Any = None) -> None:
        start = keras.initializers.Constant(math.log(self._start))
        self.log_scale = self.add_weight(shape=(), initializer=start, name="log_scale")

    def factor(self) -> Tensor:
        return ops.exp(ops.cast(self.log_scale, wide_dtype(self.compute_dtype)))
