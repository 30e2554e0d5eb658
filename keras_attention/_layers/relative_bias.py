"""T5's learned bias for each distance."""

from typing import Any

import numpy as np
from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.tensors import Tensor, wide_dtype
from keras_attention._base.layer import register
from keras_attention._base.position_bias import PositionBias, hides_nothing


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
        by_offset = ops.take(
            ops.cast(self.table, wide_dtype(self.compute_dtype)), self._buckets(), axis=0
        )
        return ops.transpose(ops.take(by_offset, offsets + most, axis=0), (0, 3, 1, 2))

    def get_config(self) -> dict[str, Any]:
        names = ("num_heads", "num_buckets", "max_distance", "bidirectional")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
