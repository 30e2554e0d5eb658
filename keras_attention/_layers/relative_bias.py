"""T5's learned bias for each distance."""

from typing import Any

import numpy as np
from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.devices import comparable
from keras_attention._backend.tensors import Tensor, wide_dtype
from keras_attention._base.layer import register
from keras_attention._base.position_bias import PositionBias, hides_nothing


@register
class RelativeBias(PositionBias):
    """A position bias that each head learns for each range of distances from query to key.

        bias = table[bucket(key position - query position), head]

    This is the relative position bias of T5 (Raffel et al., 2020). Distances are grouped into
    buckets. In each direction, half of the buckets hold one short distance each. The other half
    hold ranges that grow geometrically.

    Pass an instance as the `position_bias` of one or more attention layers. Its only weight,
    `table`, has the shape (num_buckets, num_heads) and starts at zero.

    Args:
        num_heads: The number of heads of the attention layers that use this bias.
        num_buckets: The total number of buckets. If `bidirectional`, each direction gets half.
        max_distance: Distances of this size or more all share their direction's last bucket.
        bidirectional: Whether keys after the query have buckets of their own. Pass `False` for
            causal attention, as in T5's decoder.
        **kwargs: Standard layer arguments, such as `name` and `dtype`.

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
        """The bucket of each offset of key from query, from -`max_distance` to `max_distance`."""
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
        offsets = comparable(key_positions) - comparable(query_positions)
        offsets = ops.clip(ops.squeeze(offsets, 1), -most, most)
        by_offset = ops.take(
            ops.cast(self.table, wide_dtype(self.compute_dtype)), self._buckets(), axis=0
        )
        return ops.transpose(ops.take(by_offset, offsets + most, axis=0), (0, 3, 1, 2))
