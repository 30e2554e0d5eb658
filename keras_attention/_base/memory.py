"""Keys and values that are projected once, for use with many queries."""

from typing import Any, NamedTuple

from keras_attention._arguments import checks
from keras_attention._backend.tensors import Tensor, dtype_of, same_shape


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


class Layout(NamedTuple):
    """The shapes and dtypes of a layer's projected queries, keys, values and output."""

    heads: Any  # of the keys and values; None for any number
    query_width: Any
    key_width: Any
    value_width: Any
    output_axes: tuple[Any, ...]
    key_dtype: str
    value_dtype: str | None  # None where the keys serve as values

    def check(self, name: str, maker: str, memory: tuple[Tensor, ...]) -> None:
        """Refuses a prepared memory, or a cache, that another layer made."""
        shapes = [None if x is None else tuple(x.shape) for x in memory[:3]]
        batch, keys = (*(shapes[2] or ()), None, None)[:2]
        key, value = ((batch, self.heads, keys, n) for n in (self.key_width, self.value_width))
        expected = [key, value if self.value_dtype else None, (batch, keys)]
        dtype, found = self.value_dtype or self.key_dtype, dtype_of(memory[memory[1] is not None])
        if found != dtype or not all(map(same_shape, shapes, expected)):
            rule = f"come from this layer's `{maker}`, with dtype {dtype} and shapes {expected}"
            checks.refuse(name, rule, (found, shapes))
