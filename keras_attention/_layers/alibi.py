"""ALiBi: a bias that falls with distance."""

from typing import Any

import numpy as np
from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.devices import comparable
from keras_attention._backend.tensors import Tensor, wide_dtype
from keras_attention._base.layer import register
from keras_attention._base.position_bias import PositionBias, hides_nothing


@register
class ALiBi(PositionBias):
    """A position bias that lowers each score in proportion to the distance from query to key.

        bias = -slope · |query position - key position|

    This is attention with linear biases (Press, Smith and Lewis, 2022). Each head has the fixed
    slope that the paper gives it, so nothing is trained. Pass an instance as the `position_bias` of
    an attention layer.

    Args:
        num_heads: The number of heads of the attention layer that uses this bias.
        **kwargs: Standard layer arguments, such as `name` and `dtype`.

    Examples:
        >>> ka.ALiBi(4).slopes.tolist()
        [0.25, 0.0625, 0.015625, 0.00390625]
    """

    def __init__(self, num_heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_heads = checks.integer("num_heads", num_heads)

    @property
    def slopes(self) -> np.ndarray:
        """Each head's slope, as an array of shape (num_heads,).

        If `num_heads` is a power of two, the slopes are a geometric series that ends at 2⁻⁸.
        Otherwise the series is that of the next lower power of two. The remaining heads then get
        slopes that lie half a step above its first terms.
        """
        whole = 1 << self.num_heads.bit_length() - 1
        steps = np.concatenate([np.arange(whole) + 1, np.arange(self.num_heads - whole) + 0.5])
        return 2 ** (-8 * steps / whole)

    @hides_nothing
    def bias(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        dtype = wide_dtype(self.compute_dtype)
        distance = ops.abs(comparable(key_positions) - comparable(query_positions))
        return ops.cast(distance, dtype) * ops.convert_to_tensor(-self.slopes[:, None, None], dtype)
