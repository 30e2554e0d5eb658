"""Tokens as the labels of a picture."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_attention._core import checks
from keras_attention._core.tensors import to_numpy

Tokens = Sequence[str | bytes]
PADDING_LABEL = re.compile(r"|[<\[]pad[>\]]", re.IGNORECASE)
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def read_labels(name: str, tokens: Any, room: int) -> list[str]:
    """Empty if there are no tokens."""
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


def without_padding(
    weights: np.ndarray, source_tokens: Any, target_tokens: Any
) -> tuple[np.ndarray, list[str], list[str]]:
    """(heads, queries, keys) weights, and the labels of their keys and of their queries."""
    _, queries, keys = weights.shape
    columns = read_labels("source_tokens", source_tokens, keys)
    rows = read_labels("target_tokens", target_tokens, queries)
    weights = weights[:, : len(rows) or None, : len(columns) or None]
    reads = np.any(weights != 0, axis=(0, 2))
    down = span(reads & ~marks_padding(rows) if rows else reads)
    is_read = np.any(weights[:, down] != 0, axis=(0, 1))
    across = span(is_read | ~marks_padding(columns)) if columns else slice(None)
    down = down if rows else slice(down.stop)  # positions without labels keep their numbers
    return weights[:, down, across], columns[across], rows[down]


def marks_padding(labels: list[str]) -> np.ndarray:
    return np.array([bool(PADDING_LABEL.fullmatch(label)) for label in labels])


def span(real: np.ndarray) -> slice:
    """From the first True to the last, or everything if there is none."""
    found = np.flatnonzero(real)
    return slice(found[0], found[-1] + 1) if len(found) else slice(None)
