"""The one operation of this package that the search for masks may add to a model's graph."""

from typing import Any

import keras
from keras import ops

from keras_attention._backend.keras_private import set_keras_mask
from keras_attention._backend.portable import select
from keras_attention._backend.tensors import Tensor, constant
from keras_attention._base.layer import register


@register
class WithMask(keras.Operation):
    """A copy of a tensor that carries the mask. Or, if it `clears`, one with zeros for padding."""

    def __init__(self, clears: bool = False, name: str | None = None) -> None:
        super().__init__(name=name)
        self.clears = clears

    def call(self, x: Tensor, mask: Tensor) -> Tensor:
        if not self.clears:
            copy = ops.copy(x)
            set_keras_mask(copy, mask)
            return copy
        mask = ops.cast(mask, "bool")
        while len(mask.shape) < len(x.shape):
            mask = ops.expand_dims(mask, -1)
        return select(mask, x, constant(0, x))

    def compute_output_spec(self, x: Tensor, mask: Tensor) -> Tensor:
        return keras.KerasTensor(x.shape, x.dtype)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "clears": self.clears}
