"""The attention layers' dropout, as a layer for the rest of a model."""

from typing import Any

from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.tensors import Shape, Tensor
from keras_attention._base.layer import BaseLayer, register
from keras_attention._base.seeds import draw_dropout, read_seed_option


@register
class HashedDropout(BaseLayer):
    """A replacement for `keras.layers.Dropout` that is faster under XLA on a CPU.

    XLA's random number generator is slow on a CPU. This layer avoids it: a hash of the seed and of
    each element's position decides whether that element is dropped.

    Args:
        rate: The fraction of the input that is dropped in training.
        seed: The random seed.
        **kwargs: Standard layer arguments, such as `name` and `dtype`.

    Examples:
        >>> dropped = ka.HashedDropout(0.5)(np.ones((4, 64)), training=True)
        >>> np.unique(dropped).tolist()
        [0.0, 2.0]
    """

    def __init__(self, rate: float, *, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate = checks.rate("rate", rate)
        self.seed, self.seed_generator = read_seed_option(seed, draws=self.rate > 0)
        self.built = True

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        """Drops random elements in training, and divides the others by 1 - `rate`.

        Args:
            inputs: A tensor of any shape.
            training: Whether to apply dropout. Otherwise the values pass through unchanged.

        Returns:
            A tensor with the shape of `inputs`.
        """
        inputs = ops.cast(inputs, self.compute_dtype)
        dropout = draw_dropout(self.seed_generator, self.rate if training else 0, ops.shape(inputs))
        return inputs if dropout is None else dropout(inputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
