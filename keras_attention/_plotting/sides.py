"""Which sentence's tokens go on each side of a map."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_attention._arguments import checks
from keras_attention._inspection.lineage import MapInfo


def tokens_of(
    key: str, info: MapInfo | None, maps: dict[str, np.ndarray], source: Any, target: Any
) -> tuple[Any, Any]:
    """The tokens of one map's keys and queries. Each of `maps` is (heads, queries, keys)."""
    _, queries, keys = maps[key].shape
    is_self = queries == keys and (not info or (info.has_queries and info.queries == info.keys))
    if target is not None and isinstance(source, Mapping) != isinstance(target, Mapping):
        checks.refuse("target_tokens", "be a dict if `source_tokens` is one, and else not", target)
    if isinstance(source, Mapping):
        return source.get(key), (target or (source if is_self else {})).get(key)

    tokens = {"source": source, "target": target, "neither": None}
    tokens |= {"only": source} if target is None else {}
    if info and info.sentences and {*info.sentences} <= tokens.keys():
        of_keys, of_queries = info.sentences
        has_labels = is_self or (info.has_queries and of_queries != of_keys)
        return tokens[of_keys], tokens[of_queries] if has_labels else None
    # Where none of the model's inputs could be followed, a map is like one of the user's own.
    was_followed = info and (info.keys or info.is_folded)
    if target is None and (source is None or not was_followed):
        return source, source if is_self else None
    if not was_followed and (fitting := tokens_by_shape(key, maps, source, target)):
        return fitting
    raise ValueError(
        f"`view` cannot tell which tokens belong to the map {key!r}. Give two dicts, as in "
        f"`view(maps, {{{key!r}: key_tokens, ...}}, {{{key!r}: query_tokens, ...}})`."
    )


def tokens_by_shape(key: str, maps: dict[str, np.ndarray], source: Any, target: Any) -> Any:
    """For a map that no model vouches for. Returns None if the shapes leave a choice."""
    _, queries, keys = maps[key].shape
    lengths = [0 if x is None else len(x) for x in (source, target)]
    if queries == keys and max(lengths) > keys:  # only the shorter sentence fits
        return (target if lengths[0] > keys else source,) * 2
    if len(maps) == 1 or (queries != keys and (queries > 1 or lengths[1] == 1)):
        return source, target if queries >= lengths[1] else None
    crossing = [x.shape[1:] for x in maps.values() if 1 < x.shape[1] != x.shape[2]]
    if not crossing or keys not in crossing[0]:
        return None
    tokens = target if keys == crossing[0][0] else source
    return tokens, tokens if queries == keys else None
