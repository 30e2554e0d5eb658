"""Biases that are computed from the positions, so their whole matrix is never needed at once."""

from collections.abc import Callable
from typing import TypeVar

from keras_attention._backend.tensors import Tensor
from keras_attention._base.layer import Layer

Method = TypeVar("Method", bound=Callable[..., Tensor])


class PositionBias(Layer):
    """The base class for a bias on the scores that depends on the positions of query and key.

    Subclass it and override `bias`. Then pass an instance as the `position_bias` of an attention
    layer. A bias of -inf hides a key, so a subclass can also define a sparse attention pattern.

    A subclass may have trainable weights. Create them in `__init__` or in `build`.

    Examples:
        >>> class EveryOther(ka.PositionBias):
        ...     def bias(self, query_positions, key_positions):
        ...         return keras.ops.where((query_positions - key_positions) % 2 == 0, 0.0, -np.inf)
        >>> layer, x = ka.ScaledDotProductAttention(position_bias=EveryOther()), np.ones((1, 4, 8))
        >>> layer(x, x, return_attention_scores=True)[1].numpy()[0, 0].tolist()
        [0.5, 0.0, 0.5, 0.0]
    """

    def bias(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """Computes the bias that is added to the scaled scores. Subclasses must override it.

        Do not assume that the positions start at 0 or are in order. The attention layer may ask for
        one tile of the score matrix, or for the slots of a cache.

        Args:
            query_positions: int32, of shape (batch or 1, 1, queries, 1).
            key_positions: int32, of shape (batch or 1, 1, 1, keys).

        Returns:
            Floats that broadcast to (batch, heads, queries, keys). A bias of -inf hides a key.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define `bias(self, query_positions, key_positions)`."
        )

    def call(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """Returns `bias(query_positions, key_positions)`. Calling the layer also builds it."""
        return self.bias(query_positions, key_positions)


def hides_nothing(bias: Method) -> Method:
    """Marks a `bias` that is never -inf, to skip that check. An override loses the mark."""
    vars(bias)["hides"] = False
    return bias
