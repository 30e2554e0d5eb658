"""The attention layers' dropout, as a layer for the rest of a model."""

from typing import Any

from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.tensors import Shape, Tensor
from keras_attention._base.layer import Layer, register
from keras_attention._base.seeds import draw_dropout, read_seed_option


@register
class HashedDropout(Layer):
    """Dropout that is cheap under XLA on a CPU, where drawing random numbers is slow.

    Its draws are a hash of the seed and each element's position.

    Args:
        rate: The share of the input that is dropped in training.
        seed: Seeds the draws.

    Examples:
        >>> dropped = ka.HashedDropout(0.5)(np.ones((4, 64)), training=True)
        >>> np.unique(dropped).tolist()
        [0.0, 2.0]
    """

    def __init__(self, rate: float, *, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate = checks.rate("rate", rate)
        self.seed, self.seed_generator = read_seed_option(seed, draws=self.rate > 0)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        """In training, zeroes a share of the inputs, and scales up the rest."""
        inputs = ops.cast(inputs, self.compute_dtype)
        dropout = draw_dropout(self.seed_generator, self.rate if training else 0, ops.shape(inputs))
        return inputs if dropout is None else dropout(inputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rate": self.rate, "seed": self.seed}
