"""Tokens as the labels of a picture."""

import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.tensors import to_numpy
from keras_attention._plotting.sinks import sink_shares

Tokens = Sequence[str | bytes]
PADDING_LABEL = re.compile(r"|[<\[]pad[>\]]", re.IGNORECASE)
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def read_labels(name: str, tokens: Any, room: int) -> list[str]:
    """Converts the tokens to printable labels. The list is empty if `tokens` is None."""
    if tokens is None:
        return []
    if isinstance(tokens, str | bytes):
        checks.refuse(name, "be a list of tokens, not one string", tokens)
    tokens = to_numpy(tokens) if hasattr(tokens, "shape") else tokens
    labels = [t.decode(errors="replace") if isinstance(t, bytes) else str(t) for t in tokens]
    if not 0 < len(labels) <= room:
        checks.refuse(name, f"have from 1 to {room} tokens, to match the weights", labels)
    # No font draws a control character, so each is shown as Python writes it.
    return [CONTROL.sub(lambda found: repr(found[0])[1:-1], label) for label in labels]


class Side(NamedTuple):
    """The keys of a map, or its queries."""

    labels: list[str]
    has_weight: np.ndarray  # for each position


def read_sides(weights: np.ndarray, source_tokens: Any, target_tokens: Any) -> tuple[Side, Side]:
    """The keys and the queries of (heads, queries, keys) weights."""
    _, queries, keys = weights.shape
    # Some of Keras's layers spread a query that may read nothing evenly, over the padding too.
    uneven = weights[np.any(weights != weights[..., :1], axis=-1)]
    is_read = np.any(uneven != 0, axis=0) if len(uneven) else np.any(weights != 0, axis=(0, 1))
    reads = np.any(weights != 0, axis=(0, 2))
    return (
        Side(read_labels("source_tokens", source_tokens, keys), is_read),
        Side(read_labels("target_tokens", target_tokens, queries), reads),
    )


def positions_of(side: Side, others: Iterable[Side]) -> np.ndarray:
    """The positions that the labels belong to, or every position if there are no labels.

    Three tokens for the ids [0, 0, 3, 4, 5] belong on the three positions that have weight. Not
    every map shows where the padding is, so the `others` that have the same tokens are checked too.
    """
    count, size = len(side.labels), len(side.has_weight)
    if count in (0, size):
        return np.arange(size)
    is_token = ~marks_padding(side.labels)
    alike = [x for x in (side, *others) if x.labels == side.labels and len(x.has_weight) == size]
    for real in (x.has_weight for x in alike):
        if real.sum() == count and (is_token.all() or not real[count:].any()):
            return np.flatnonzero(real)
    if side.has_weight[count:].any() and (is_token & ~side.has_weight[:count]).any():
        warnings.warn(
            f"The {count} tokens label the first {count} of {size} positions. Some of those have "
            "no weight while later ones have, so the labels may stand on padding. Give a token for "
            'every position, with "" for padding.',
            stacklevel=4,
        )
    return np.arange(count)


class Shown(NamedTuple):
    """What a picture shows of one example's map."""

    weights: np.ndarray  # (heads, queries, keys)
    columns: list[str]  # this and the next are empty if there are no labels
    rows: list[str]
    sink: np.ndarray | None  # (heads, queries): the share that no key gets, if there is one


def without_padding(
    weights: np.ndarray, keys: Side, queries: Side, others: Sequence[Side] = ()
) -> Shown:
    columns, rows, others = keys.labels, queries.labels, (keys, queries, *others)
    weights = weights[:, positions_of(queries, others)]
    sink = sink_shares(weights)  # before keys are left out, since their weight went to no sink
    weights = weights[:, :, positions_of(keys, others)]
    reads = np.any(weights != 0, axis=(0, 2))
    down = span(reads & ~marks_padding(rows) if rows else reads)
    is_read = np.any(weights[:, down] != 0, axis=(0, 1))
    across = span(is_read | ~marks_padding(columns)) if columns else slice(None)
    down = down if rows else slice(down.stop)  # positions without labels keep their numbers
    sink = None if sink is None else sink[:, down]
    return Shown(weights[:, down, across], columns[across], rows[down], sink)


def marks_padding(labels: list[str]) -> np.ndarray:
    return np.array([bool(PADDING_LABEL.fullmatch(label)) for label in labels])


def span(real: np.ndarray) -> slice:
    """From the first True to the last, or everything if there is none."""
    found = np.flatnonzero(real)
    return slice(found[0], found[-1] + 1) if len(found) else slice(None)
