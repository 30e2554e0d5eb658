"""Which sentence's tokens go on each side of a map."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_attention._inspection.roles import Role

Maps = dict[str, np.ndarray]  # each is (heads, queries, keys)
Roles = dict[str, Role | None]


def tokens_of(maps: Maps, told: Roles, source: Any, target: Any) -> dict[str, tuple[Any, Any]]:
    """The tokens of each map's keys and queries. `told` has the roles from `attention_maps`."""
    square = [key for key, x in maps.items() if x.shape[1] == x.shape[2]]
    if isinstance(source, Mapping):
        readers = target or {key: source.get(key) for key in square}
        return {key: (source.get(key), readers.get(key)) for key in maps}
    if target is None and "cross" not in told.values():
        return {key: (source, source if key in square else None) for key in maps}

    sides = {"encoder": (source, source), "decoder": (target, target), "cross": (source, target)}
    lengths = [0 if x is None else len(x) for x in (source, target)]
    pooling = [key for key, x in maps.items() if x.shape[1] == 1 and lengths[1] != 1]
    maps_of_pairs = {key: x for key, x in maps.items() if key not in pooling}
    roles = roles_of(maps_of_pairs, told, *lengths)
    pooled = {key: (target if told[key] == "decoder" else source, None) for key in pooling}
    return pooled | {key: sides[role] for key, role in roles.items()}


def roles_of(maps: Maps, told: Roles, sources: int, targets: int) -> dict[str, Role]:
    """`sources` and `targets` count the two sentences' tokens."""
    crossing = next((x.shape[1:] for x in maps.values() if x.shape[1] != x.shape[2]), None)

    def certain_role(key: str) -> Role | None:
        _, queries, keys = maps[key].shape
        if queries != keys:
            return "cross"
        if told[key] in ("encoder", "decoder", "cross"):
            return told[key]
        if crossing:
            return "decoder" if queries == crossing[0] else "encoder"
        if max(sources, targets) > keys:  # only the shorter sentence fits
            return "decoder" if sources > targets else "encoder"
        return None

    certain = {key: certain_role(key) for key in maps}
    guesses = guess_roles(maps, told)
    guessed = [key for key in maps if certain[key] is None]
    if guessed and not is_a_usual_model(guesses, told):
        warnings.warn(
            f"The maps {guessed} fit both sentences, so their labels are a guess: "
            f"{ {key: guesses[key] for key in guessed} }. Name the sides with two dicts, as in "
            f"`view(maps, {{{guessed[0]!r}: key_tokens, ...}}, "
            f"{{{guessed[0]!r}: query_tokens, ...}})`.",
            stacklevel=4,
        )
    return {key: certain[key] or guesses[key] for key in maps}


def guess_roles(maps: Maps, told: Roles) -> dict[str, Role]:
    """Guesses the roles from causal masks and from the order of the maps.

    A causal map is the decoder's. The encoder runs before the decoder. Cross-attention runs after
    the decoder's first map, or last of all.
    """
    roles: dict[str, Role] = {}
    for key, weights in maps.items():
        is_late = "decoder" in roles.values() or len(roles) + 1 == len(maps)
        is_alone = len(maps) == 1 and told[key] != "self"
        if not np.triu(weights, 1).any() and not is_alone:
            roles[key] = "decoder"
        else:
            roles[key] = "cross" if is_late and told[key] != "self" else "encoder"
    return roles


def is_a_usual_model(guesses: dict[str, Role], told: Roles) -> bool:
    """Whether the guess needs no warning: a Transformer in its usual order, or one user's array."""
    if len(guesses) == 1:
        return all(told[key] is None for key in guesses)
    return bool(re.fullmatch("(encoder)+(decodercross)+", "".join(guesses.values())))
