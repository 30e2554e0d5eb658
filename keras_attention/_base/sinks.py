"""The weight of the `use_sinks` option."""

from typing import Any

from keras_attention._base.layer import BaseLayer


class Sinks(BaseLayer):
    """One learned logit for each head.

    It is a sublayer because Keras lists a layer's own weights before its sublayers', and these
    must follow the projections'.
    """

    def __init__(self, heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.build((heads,))

    def build(self, input_shape: Any) -> None:
        self.logits = self.add_weight(shape=input_shape, initializer="zeros", name="logits")
