"""Biases that are a function of the positions, and so never need their whole matrix."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.tensors import Tensor
from keras_attention._base.layer import Layer, register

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
        return self.bias(query_positions, key_positions)


def hides_nothing(bias: Method) -> Method:
    """Spares the search for -inf. It marks the method, so that an override is searched again."""
    vars(bias)["hides"] = False
    return bias


@register
class ALiBi(PositionBias):
    """Attention with linear biases (Press, Smith and Lewis, 2022): -slope · |distance|.

    Args:
        num_heads: The attention's. Each head has the paper's slope.

    Examples:
        >>> ka.ALiBi(4).slopes.tolist()
        [0.25, 0.0625, 0.015625, 0.00390625]
    """

    def __init__(self, num_heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_heads = checks.integer("num_heads", num_heads)

    @property
    def slopes(self) -> np.ndarray:
        """A geometric series down to 2⁻⁸. Heads past a power of two fall halfway between."""
        whole = 1 << self.num_heads.bit_length() - 1
        steps = np.concatenate([np.arange(whole) + 1, np.arange(self.num_heads - whole) + 0.5])
        return 2 ** (-8 * steps / whole)

    @hides_nothing
    def bias(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        distance = ops.cast(ops.abs(key_positions - query_positions), self._score_dtype)
        return distance * ops.convert_to_tensor(-self.slopes[:, None, None], self._score_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_heads": self.num_heads}


@register
class RelativeBias(PositionBias):
    """T5's bias (Raffel et al., 2020): each head learns one number for each bucket of distances.

    Half of a direction's buckets hold one distance each, and the others grow geometrically. Its
    one weight is (buckets, heads), and starts at zero.

    Args:
        num_heads: The attention's.
        num_buckets: For both directions together.
        max_distance: From here on, all distances share a bucket.
        bidirectional: Whether later keys have buckets of their own. T5's decoder has none.

    Examples:
        >>> shared, x = ka.RelativeBias(4), np.ones((2, 5, 8))
        >>> first, second = (ka.MultiHeadAttention(4, 2, position_bias=shared) for _ in range(2))
        >>> tuple(second(first(x, x), x).shape), tuple(shared.table.shape)
        ((2, 5, 8), (32, 4))
    """

    def __init__(
        self,
        num_heads: int,
        num_buckets: int = 32,
        max_distance: int = 128,
        bidirectional: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = checks.integer("num_heads", num_heads)
        self.bidirectional = checks.flag("bidirectional", bidirectional)
        directions = 1 + self.bidirectional
        self.num_buckets = checks.integer("num_buckets", num_buckets, minimum=2 * directions)
        count = self.num_buckets // directions
        self.max_distance = checks.integer("max_distance", max_distance, minimum=count // 2 + 1)
        self.table = self.add_weight(
            shape=(self.num_buckets, self.num_heads), initializer="zeros", name="table"
        )
        self.built = True

    def _buckets(self) -> np.ndarray:
        """For each key position less the query's, from -`max_distance` to `max_distance`."""
        count = self.num_buckets // (1 + self.bidirectional)
        exact, distance = count // 2, np.arange(self.max_distance + 1)
        growth = np.log(np.maximum(distance, exact) / exact) / np.log(self.max_distance / exact)
        # The 1e-9 keeps a distance that is exactly on an edge from rounding down.
        back = np.minimum(distance, exact) + np.floor(growth * (count - exact) + 1e-9)
        back = np.minimum(back, count - 1).astype("int32")
        ahead = back[1:] + count if self.bidirectional else 0 * back[1:]
        return np.concatenate([back[::-1], ahead])

    @hides_nothing
    def bias(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        most = self.max_distance
        offsets = ops.clip(ops.squeeze(key_positions - query_positions, 1), -most, most)
        by_offset = ops.take(ops.cast(self.table, self._score_dtype), self._buckets(), axis=0)
        return ops.transpose(ops.take(by_offset, offsets + most, axis=0), (0, 3, 1, 2))

    def get_config(self) -> dict[str, Any]:
        names = ("num_heads", "num_buckets", "max_distance", "bidirectional")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
