"""One line out for each line in, whatever is wrong with some."""

import itertools
import re
import sys
from collections.abc import Iterable

import tensorflow as tf

from ka_examples.data.corpus import normalize
from ka_examples.data.lines import UNREADABLE, misencoded
from ka_examples.data.translation import MAX_SERVING_TOKENS
from ka_examples.serving.saved_model import SavedTranslator


def translate_lines(
    translator: SavedTranslator, lines: Iterable[str], batch_size: int, encoding: str | None
) -> None:
    """Prints one line for each line, in order. A refused one is left empty, and reported."""
    refused = False

    def refuse(message: str) -> str:
        nonlocal refused
        refused = True
        print(message, file=sys.stderr)
        return ""

    def readable(number: int, line: str) -> str:
        if re.search(f"[{UNREADABLE}\ud800-\udfff]", line):  # the latter, in arguments
            return refuse(misencoded("The input", number, encoding))
        return normalize(line)

    def answers(batch: list[tuple[int, str]]) -> list[str]:
        try:
            return translator([line for _, line in batch])
        except tf.errors.InvalidArgumentError as error:
            if "Inputs may have at most" not in error.message:
                raise
        if len(batch) > 1:
            return answers(batch[: len(batch) // 2]) + answers(batch[len(batch) // 2 :])
        limit = f"over {MAX_SERVING_TOKENS} tokens"
        return [refuse(f"Line {batch[0][0]} is {limit}: split it into sentences.")]

    numbered = ((i, readable(i, line)) for i, line in enumerate(lines, start=1))
    while batch := list(itertools.islice(numbered, batch_size)):
        print("\n".join(re.sub("[\r\n]", " ", x) for x in answers(batch)), flush=True)
    if refused:
        sys.exit(1)
