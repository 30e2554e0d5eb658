"""The holder of the sinks, and of a learned scale."""

from typing import Any

import keras

from keras_attention._base.layer import BaseLayer


class OneWeight(BaseLayer):
    """A sublayer with a single weight, which is its attribute of that name.

    Keras lists a layer's own weights before its sublayers', and this one must follow the
    projections'.
    """

    def __init__(self, weight: str, shape: tuple[int, ...], start: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        initializer = keras.initializers.Constant(start)
        setattr(self, weight, self.add_weight(shape=shape, initializer=initializer, name=weight))
        self.built = True
