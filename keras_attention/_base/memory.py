"""Keys and values that are projected once, for use with many queries."""

from typing import Any, NamedTuple

from keras_attention._arguments import checks
from keras_attention._backend.tensors import Tensor


class PreparedMemory(NamedTuple):
    """Projected keys and values. A layer's `prepare` returns them, and its `attend` takes them.

    Attributes:
        key: The projected keys, (batch, heads, keys, width).
        value: The projected values, (batch, heads, keys, width). It is None if the keys also serve
            as values.
        mask: (batch, keys), False at padding.

    Examples:
        >>> layer, memory = ka.BahdanauAttention(16), np.ones((2, 7, 8))
        >>> layer.build((None, 3), memory.shape)
        >>> prepared = layer.prepare(memory)
        >>> tuple(prepared.mask.shape), tuple(layer.attend(np.ones((2, 3)), prepared).shape)
        ((2, 7), (2, 8))
    """

    key: Tensor
    value: Tensor
    mask: Tensor

    @classmethod
    def read(cls, prepared: Any) -> "PreparedMemory":
        """Converts any tuple `(key, value, mask)` to a `PreparedMemory`.

        A loaded SavedModel returns these three in a tuple class of its own.
        """
        if not isinstance(prepared, tuple) or len(prepared) != len(cls._fields):
            checks.refuse("prepared", "be the result of `prepare`", type(prepared))
        return cls(*prepared)


class WholeMemory(PreparedMemory):
    """What a layer's `call` has prepared for its own queries, all of which come at once."""

    # Without padding, the kernels are spared the mask. It is still there, all True, for a subclass
    # whose `attend` reads it. A copy by `_replace` may have another, and so falls back to this.
    has_padding = True
