"""A memory that has been projected once, for many queries."""

from typing import Any, NamedTuple

from keras_attention._arguments import checks
from keras_attention._backend.tensors import Tensor, dtype_of, same_shape


class PreparedMemory(NamedTuple):
    """What `prepare` returns: a memory that has been projected once, for many queries.

    Examples:
        >>> layer, memory = ka.BahdanauAttention(16), np.ones((2, 7, 8))
        >>> layer.build((None, 3), memory.shape)
        >>> prepared = layer.prepare(memory)
        >>> tuple(prepared.mask.shape), tuple(layer.attend(np.ones((2, 3)), prepared).shape)
        ((2, 7), (2, 8))
    """

    key: Tensor  # (batch, heads, keys, width)
    value: Tensor  # (batch, heads, keys, width)
    mask: Tensor  # (batch, keys)

    @classmethod
    def read(cls, prepared: Any) -> "PreparedMemory":
        """Takes any tuple of the three, since a SavedModel gives back a class of its own."""
        if not isinstance(prepared, tuple) or len(prepared) != len(cls._fields):
            checks.refuse("prepared", "be the result of `prepare`", type(prepared))
        return cls(*prepared)


class MemoryLayout(NamedTuple):
    """The shape of a layer's keys and values, once they are projected."""

    heads: int | None  # None for any number
    key_width: Any
    value_width: Any

    def check(self, name: str, maker: str, memory: tuple[Tensor, ...], dtype: str) -> None:
        """Refuses a prepared memory, or a cache, that another layer made."""
        shapes = [tuple(x.shape) for x in memory[:3]]
        batch, keys = (*shapes[2], None, None)[:2]
        expected = [*((batch, self.heads, keys, width) for width in self[1:]), (batch, keys)]
        if dtype_of(memory[1]) != dtype or not all(map(same_shape, shapes, expected)):
            rule = f"come from this layer's `{maker}`: {dtype}, of shapes {expected}"
            checks.refuse(name, rule, (dtype_of(memory[1]), shapes))
