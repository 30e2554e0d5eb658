"""Random strings of letters, as ids."""

import string
from typing import Any

import numpy as np

SYMBOLS = ["<pad>", "<s>", "</s>", *string.ascii_lowercase]
START_ID, END_ID, FIRST_LETTER = 1, 2, 3


def draw(random: Any, lengths: Any) -> list[tuple[int, ...]]:
    """One sequence for each length, from a NumPy generator."""
    return [tuple(random.integers(FIRST_LETTER, len(SYMBOLS), n).tolist()) for n in lengths]


def copied_right(ids: Any, rows: np.ndarray) -> np.ndarray:
    """For each letter of rows of one length, and for their end: whether the copy has it."""
    wanted = np.pad(rows, ((0, 0), (0, 1)), constant_values=END_ID)
    return np.asarray(np.asarray(ids)[:, : wanted.shape[1]] == wanted)


def labels(ids: Any) -> list[str]:
    return [SYMBOLS[i] for i in ids]
