"""Reads a parallel corpus: two line-aligned files, or one file of pairs."""

import locale
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ka_examples.data.lines import CorpusError, read_lines
from ka_examples.data.table import Row, read_column, read_table

Pair = tuple[str, str]

SIDES = ({"source", "src", "input", "original"}, {"target", "tgt", "trg", "output", "translation"})
# What a header row is made of: those, these, and the languages' names and codes.
COLUMN_WORDS = {
    *SIDES[0],
    *SIDES[1],
    *(name for name in locale.locale_alias if name.isalpha()),
    *re.findall(
        r"\w+",
        "text texte sentence sentences phrase phrases word words language lang column col cible "
        "traduction quelle ziel eng fra fre deu ger spa ita por rus chinese hindi ukrainian "
        "anglais français francais allemand espagnol englisch französisch español inglés",
    ),
}


def read_corpus(paths: Sequence[Path]) -> list[Pair]:
    """The pairs in one file or two. Whatever is left out is said aloud."""
    names = " and ".join(map(str, paths))
    rows = read_table(paths[0], read_lines(paths[0])) if len(paths) == 1 else read_aligned(*paths)
    header, rows = split_header(rows)
    if header:
        print(f"{names}, line {header.line}: left out a header row, {header.cells}.")
    source, target = text_columns(header, rows)
    if (source, target) != (0, 1):
        print(f"{names}: the source is column {source + 1}, and the target column {target + 1}.")
    pairs = [(tidy(cells[source]), tidy(cells[target])) for _, cells in rows]
    whole = [pair for pair in pairs if all(pair)]
    if not whole:
        line = rows[0].line if rows else 1
        raise CorpusError(f"{names}, line {line} on: there is no pair of sentences.")
    if one_sided := sum(any(pair) for pair in pairs) - len(whole):
        print(f"{names}: left out {one_sided} pairs that are empty on one side.")
    return whole


def read_aligned(source: Path, target: Path) -> list[Row]:
    sources, targets = (read_column(path, read_lines(path)) for path in (source, target))
    # Blank lines at the end of one file alone misalign nothing.
    longer, shorter = sorted((sources, targets), key=len, reverse=True)
    if any(line.strip() for line in longer[len(shorter) :]):
        raise CorpusError(
            f"{source} has {len(sources)} lines but {target} has {len(targets)}, so line "
            f"{len(shorter) + 1} has no partner. Line N of one must translate line N of the other."
        )
    return [Row(i + 1, [*cells]) for i, cells in enumerate(zip(sources, targets, strict=False))]


def words_of(cell: str) -> set[str]:
    """The words of what could be a column's name, and none for what must be a sentence."""
    cell = tidy(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell)).lower()
    if re.search(r"[.!?,]|^\w\w \w\w$", cell):  # "he is" is also two languages' codes
        return set()
    return set(re.findall(r"[^\W\d_]+", re.sub(r"^(\w\w)[-_]\w\w$", r"\1", cell)))  # en_GB is en


def split_header(rows: list[Row]) -> tuple[Row | None, list[Row]]:
    """The first row of several cells is a header if it names two columns, as "English, French"."""
    for i, row in enumerate(rows):
        cells = {cell.strip().lower(): words_of(cell) for cell in row.cells if cell.strip()}
        if sum(bool(cell.strip()) for cell in row.cells) > 1:
            if sum(bool(words) and words <= COLUMN_WORDS for words in cells.values()) > 1:
                return row, rows[:i] + rows[i + 1 :]
            break
    return None, rows


def text_columns(header: Row | None, rows: list[Row]) -> Sequence[int]:
    """The two that are named source and target, else the first two that are not row numbers."""
    with_text = [
        i
        for i in range(len(rows[0].cells) if rows else 0)
        if any(cells[i].strip() and not cells[i].strip().isdigit() for _, cells in rows)
    ]
    if header:
        named = [[i for i in with_text if words_of(header.cells[i]) & side] for side in SIDES]
        if len(named[0]) == len(named[1]) == 1 and named[0] != named[1]:
            return named[0][0], named[1][0]
    return with_text[:2] if len(with_text) > 1 else (0, 1)


def tidy(sentence: str) -> str:
    """Composes accents, so that both ways of typing é are one, and trims the ends."""
    return unicodedata.normalize("NFC", sentence).strip()
