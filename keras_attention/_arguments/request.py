"""A call's arguments in two groups: those for the queries, and those for the keys and values."""

import inspect
from typing import Any, NamedTuple

from keras import ops

from keras_attention._arguments import inputs
from keras_attention._backend.keras_private import set_keras_mask
from keras_attention._backend.modes import is_ragged, to_ragged
from keras_attention._backend.tensors import Shape, Tensor, static_shape
from keras_attention._core.masks import all_of, clear_padding


class MemoryArguments(NamedTuple):
    value: Tensor
    key: Tensor | None = None
    value_mask: Tensor | None = None
    key_mask: Tensor | None = None

    @property
    def shapes(self) -> tuple[Shape, Shape]:
        """The shape of the values, and the shape of the keys."""
        return static_shape(self.value), static_shape(self.value if self.key is None else self.key)

    def read(self, dtype: str) -> tuple[Tensor, Tensor, Tensor | None]:
        """Dense keys and values, with zeros for padding, and their (batch, keys) mask."""
        is_shared = self.key is None or self.key is self.value
        key, key_mask = inputs.read_sequence(
            self.value if is_shared else self.key, self.key_mask, dtype
        )
        value, value_mask = inputs.read_sequence(self.value, self.value_mask, dtype)
        mask = all_of(value_mask, key_mask)
        value = clear_padding(value, mask)
        return value if is_shared else clear_padding(key, mask), value, mask

    def joined_mask(self) -> Tensor | None:
        """Both masks as one, for `prepare`."""
        named = {"value_mask": self.value_mask, "key_mask": self.key_mask}
        for (name, mask), shape in zip(named.items(), self.shapes, strict=True):
            inputs.check_padding_mask(name, mask, shape)
        return all_of(*(inputs.read_mask(x) for x in named.values() if x is not None))


class QueryArguments(NamedTuple):
    query: Tensor
    query_mask: Tensor | None = None
    attention_mask: Tensor | None = None
    attention_bias: Tensor | None = None
    query_offset: Tensor | None = None
    segment_ids: Any = None
    use_causal_mask: bool = False
    return_attention_scores: bool = False
    training: bool | None = None
    positions: Tensor | None = None

    def by_name(self) -> dict[str, Any]:
        """Keywords for `call` or `attend`, without `positions=None`, which an override may lack."""
        named = self._asdict()
        if self.positions is None:
            del named["positions"]
        return named

    def result(self, output: Tensor, weights: Tensor, mask: Tensor | None, has_heads: bool) -> Any:
        """The output in the query's form (one step, ragged or masked), then any weights."""
        one_step = len(static_shape(self.query)) == 2
        if one_step:
            output, mask = ops.squeeze(output, 1), None if mask is None else ops.squeeze(mask, 1)
        if is_ragged(self.query):
            output = to_ragged(output, like=self.query)
        elif mask is not None:
            set_keras_mask(output, mask)
        if not self.return_attention_scores:
            return output
        weights = ops.squeeze(weights, 2) if one_step else weights
        return output, weights if has_heads else ops.squeeze(weights, 1)


def split_arguments(call: Any, args: Any, kwargs: Any) -> tuple[QueryArguments, MemoryArguments]:
    """Sorts the arguments that an `AttentionBase` layer's `call` would get into the two groups."""
    given = dict(zip(inspect.signature(call).parameters, args, strict=False), **kwargs)
    if not call.__module__.startswith("keras_attention."):
        given.pop("positions", None)  # an override may have that name for something of its own
    named = {name: given[name] for name in QueryArguments._fields if name in given}
    return QueryArguments(**named), MemoryArguments(*map(given.get, MemoryArguments._fields))
