"""Tokens as the labels of a picture."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.tensors import to_floats, to_numpy
from keras_attention._inspection.labelled import carried
from keras_attention._inspection.lineage import MAP_INFO
from keras_attention._inspection.statistics import keys_with_weight
from keras_attention._plotting.sinks import sink_shares
from keras_attention._text.tokens import Token, readable

Tokens = Sequence[str | bytes]
PADDING_LABEL = re.compile(r"|[<\[]pad[>\]]", re.IGNORECASE)


def read_labels(name: str, tokens: Any, room: int) -> list[str]:
    """Converts the tokens to printable labels. The list is empty if `tokens` is None."""
    if tokens is None:
        return []
    if isinstance(tokens, str | bytes):
        checks.refuse(name, "be a list of tokens, not one string", tokens)
    tokens = to_numpy(tokens) if hasattr(tokens, "shape") else tokens
    texts = [t.decode(errors="replace") if isinstance(t, bytes) else t for t in tokens]
    labels = [readable(t if isinstance(t, Token) else str(t)) for t in texts]
    if not 0 < len(labels) <= room:
        checks.refuse(name, f"have from 1 to {room} tokens, to match the weights", labels)
    return labels


def check_finite(name: str, weights: np.ndarray) -> None:
    if not np.isfinite(weights).all():
        rule = "be finite. Check whether the inputs hold NaN or training has diverged"
        checks.refuse(name, rule, np.nan)


class MapAxis(NamedTuple):
    """The keys of a map, or its queries."""

    labels: list[str]
    has_weight: np.ndarray  # for each position


KeysAndQueries = tuple[MapAxis, MapAxis]


def read_sides(given: Any, keys: Any, queries: Any, name: str = "source_tokens") -> KeysAndQueries:
    """The axes of one example's weights. Tokens that are None give way to those that it carries."""
    weights, (own_keys, own_queries) = np.array(to_floats(given), ndmin=3), carried(given)
    columns = read_labels(name, own_keys if keys is None else keys, weights.shape[2])
    rows = read_labels(
        "target_tokens", own_queries if queries is None else queries, weights.shape[1]
    )
    return MapAxis(columns, keys_with_weight(weights)), MapAxis(
        rows, np.any(weights != 0, axis=(0, 2))
    )


def positions_of(axis: MapAxis, others: Iterable[MapAxis]) -> np.ndarray:
    """The positions that the labels belong to, or every position if there are no labels.

    Three tokens for the ids [0, 0, 3, 4, 5] belong on the three positions that have weight. Not
    every map shows where the padding is, so the `others` that have the same tokens are checked too.
    """
    count, size = len(axis.labels), len(axis.has_weight)
    if count in (0, size):
        return np.arange(size)
    alike = [x for x in (axis, *others) if x.labels == axis.labels and len(x.has_weight) == size]
    for real in (x.has_weight for x in alike):
        if real.sum() == count and not marks_padding(axis.labels).any():
            return np.flatnonzero(real)
    # A real token may have no weight too. Then only one end of the axis must hold all the weight.
    for real in (x.has_weight for x in alike):
        if (goes_on := real[count:].any()) != real[:-count].any():
            return np.arange(count) + (size - count) * goes_on
    raise ValueError(
        f"The weights do not show which {count} of the {size} positions the tokens {axis.labels} "
        'belong to. Give tokens for all the positions, with "" for padding, or slice the weights. '
        "If padding has weight, the model may lack a mask."
    )


class LabelledMap(NamedTuple):
    """What a picture shows of one example's map."""

    weights: np.ndarray  # (heads, queries, keys)
    columns: list[str]  # this and the next are empty if there are no labels
    rows: list[str]
    sink: np.ndarray | None  # (heads, queries): the share that no key gets, if there is one


def without_padding(
    weights: np.ndarray, axes: KeysAndQueries, others: Iterable[MapAxis] = ()
) -> LabelledMap:
    """Leaves out padded queries, and those padded keys that none of the other queries reads."""
    (keys, queries), others = axes, (*axes, *others)
    rows = queries.labels
    weights = weights[:, positions_of(queries, others)]
    reads = np.any(weights != 0, axis=(0, 2))
    down = span(reads & ~marks_padding(rows)) if rows else slice(span(reads).stop)
    weights, columns = weights[:, down], []
    if keys.labels:
        labels = dict(zip(positions_of(keys, others), keys.labels, strict=True))
        is_read = np.any(weights != 0, axis=(0, 1))
        kept = [i for i in range(len(is_read)) if is_read[i] or i in labels]
        columns = [labels.get(i, "") for i in kept]
        across = span(is_read[kept] | ~marks_padding(columns))
        weights, columns = weights[:, :, kept[across]], columns[across]
    return LabelledMap(weights, columns, rows[down], sink_shares(weights))


def one_map(given: Any, keys: Any, queries: Any, name: str = "source_tokens") -> LabelledMap:
    """What to show of one example's weights, which have one to three axes."""
    shown = without_padding(
        np.array(to_floats(given), ndmin=3), read_sides(given, keys, queries, name)
    )
    # A slice of a map has that map as its base. A pooled grid has one softmax for all its rows.
    info = MAP_INFO.get(getattr(given, "base", None))
    return shown._replace(sink=None) if info and info.pools_a_grid else shown


def marks_padding(labels: list[str]) -> np.ndarray:
    return np.array([bool(PADDING_LABEL.fullmatch(label)) for label in labels])


def span(real: np.ndarray) -> slice:
    """From the first True to the last, or everything if there is none."""
    found = np.flatnonzero(real)
    return slice(found[0], found[-1] + 1) if len(found) else slice(None)
