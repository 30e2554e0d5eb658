"""Biases that are a function of the positions, and so never need their whole matrix."""

from collections.abc import Callable
from typing import TypeVar

from keras_attention._backend.tensors import Tensor
from keras_attention._base.layer import Layer

Method = TypeVar("Method", bound=Callable[..., Tensor])


class PositionBias(Layer):
    """A bias, or a pattern, of your own: write `bias`, and give the layer as `position_bias`.

    It may have trainable weights, made in `__init__` or in `build`.

    Examples:
        >>> class EveryOther(ka.PositionBias):
        ...     def bias(self, query_positions, key_positions):
        ...         return keras.ops.where((query_positions - key_positions) % 2 == 0, 0.0, -np.inf)
        >>> layer, x = ka.ScaledDotProductAttention(position_bias=EveryOther()), np.ones((1, 4, 8))
        >>> layer(x, x, return_attention_scores=True)[1].numpy()[0, 0].tolist()
        [0.5, 0.0, 0.5, 0.0]
    """

    def bias(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """What is added to the scaled scores. A bias of -inf hides a key.

        The positions are int32, (batch or 1, 1, queries, 1) and (batch or 1, 1, 1, keys). They are
        those of one tile, or of a cache's slots, so they may start anywhere and come in any order.
        The result broadcasts to (batch, heads, queries, keys).
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define `bias(self, query_positions, key_positions)`."
        )

    def call(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """The same as `bias`. Calling the layer also builds it."""
        return self.bias(query_positions, key_positions)


def hides_nothing(bias: Method) -> Method:
    """Spares the search for -inf. It marks the method, so that an override is searched again."""
    vars(bias)["hides"] = False
    return bias
