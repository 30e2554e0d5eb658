"""Maps that carry their tokens."""

from collections.abc import Mapping, Sequence
from functools import partialmethod
from typing import Any, NamedTuple

import numpy as np

from keras_attention._inspection.lineage import MAP_INFO, MapInfo

Rows = Sequence[Sequence[str]]  # the tokens of each example, one for every position


class LabelledWeights(np.ndarray):
    """Weights whose tokens follow them through indexing, and through `mean`, `max` and `sum`.

    Every other operation gives weights without tokens. `key_tokens` and `query_tokens` are None
    unless the weights are one example's.
    """

    # Arrays of the weights' shape, with the token of each weight's key and query.
    _sides: Sequence[np.ndarray | None] = (None, None)

    @property
    def key_tokens(self) -> list[str] | None:
        return tokens_along(self._sides[0], -1)

    @property
    def query_tokens(self) -> list[str] | None:
        return tokens_along(self._sides[1], -2) if self.ndim > 1 else None

    def __getitem__(self, index: Any) -> Any:
        sides = [None if x is None else x[index] for x in self._sides]
        return with_sides(np.asarray(self)[index], sides)

    def _reduced(self, name: str, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = getattr(np.asarray(self), name)(axis, *args, **kwargs)
        if not isinstance(axis, int) or np.ndim(result) == self.ndim:
            return result
        rows = [None if x is None else np.moveaxis(x, axis, 0) for x in self._sides]
        return with_sides(result, [*map(shared_row, rows)])

    mean: Any = partialmethod(_reduced, "mean")
    max: Any = partialmethod(_reduced, "max")
    sum: Any = partialmethod(_reduced, "sum")

    def __array_wrap__(self, array: Any, *_: Any) -> Any:
        return np.asarray(array)[()]  # a plain array, or a scalar


def with_sides(weights: Any, sides: Sequence[np.ndarray | None]) -> Any:
    if isinstance(weights, np.ndarray):
        weights = weights.view(LabelledWeights)
        weights._sides = sides
    return weights


def shared_row(rows: np.ndarray | None) -> Any:
    """The first row, if all rows are the same."""
    return rows[0] if rows is not None and len(rows) and np.all(rows == rows[0]) else None


def tokens_along(tokens: np.ndarray | None, axis: int) -> list[str] | None:
    # An axis with a stride of 0 only repeats one token, as the axis of heads does.
    if tokens is None or not tokens.size or (tokens.shape[axis] > 1 and not tokens.strides[axis]):
        return None
    row = shared_row(np.moveaxis(tokens, axis, -1).reshape(-1, tokens.shape[axis]))
    return None if row is None else [*row]


def carried(weights: Any) -> tuple[list[str] | None, list[str] | None]:
    """The tokens of the keys and of the queries, for any weights of one example."""
    return getattr(weights, "key_tokens", None), getattr(weights, "query_tokens", None)


def labelled(weights: np.ndarray, info: MapInfo | None, keys: Any, queries: Any) -> np.ndarray:
    """A batch of weights with these `Rows`. Rows that are None or do not fit are left out."""

    def side(rows: Rows | None, axis: int) -> np.ndarray | None:
        if rows is None or (tokens := np.array(rows, object)).shape != (
            len(weights),
            weights.shape[axis],
        ):
            return None
        shape = [len(weights), *[1] * (weights.ndim - 1)]
        shape[axis] = -1
        return np.broadcast_to(tokens.reshape(shape), weights.shape)

    result: np.ndarray = with_sides(weights, [side(keys, -1), side(queries, -2)])
    if info:
        MAP_INFO[result] = info
    return result


class Sentence(NamedTuple):
    """The tokens of one of a model's inputs."""

    input: int  # its place among the flattened arrays that `attention_maps` was given
    as_keys: Rows
    as_queries: Rows  # for a decoder, the token that was written at each position


def with_tokens(maps: Mapping[str, np.ndarray], *sentences: Sentence) -> dict[str, np.ndarray]:
    """Labels the maps of `attention_maps`. An axis gets the first sentence that it is made from.

    So the target must come before the source, which a decoder reads too.
    """

    def one(weights: np.ndarray) -> np.ndarray:
        info = MAP_INFO.get(weights)
        if info is None or info.pools_a_grid or weights.ndim > 4:
            return weights
        keys = (x.as_keys for x in sentences if x.input in info.keys)
        queries = (x.as_queries for x in sentences if x.input in info.queries and info.has_queries)
        return labelled(weights, info, next(keys, None), next(queries, None))

    return {name: one(weights) for name, weights in maps.items()}
