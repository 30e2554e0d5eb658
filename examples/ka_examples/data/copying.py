"""Random strings of letters, as ids."""

import string
from typing import Any

SYMBOLS = ["<pad>", "<s>", "</s>", *string.ascii_lowercase]
START_ID, END_ID, FIRST_LETTER = 1, 2, 3


def draw(random: Any, lengths: Any) -> list[tuple[int, ...]]:
    """One sequence for each length, from a NumPy generator."""
    return [tuple(random.integers(FIRST_LETTER, len(SYMBOLS), n).tolist()) for n in lengths]


def labels(ids: Any) -> list[str]:
    return [SYMBOLS[i] for i in ids]
