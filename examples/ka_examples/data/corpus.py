"""Reads a parallel corpus: two line-aligned files, or one file of pairs."""

import collections
import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ka_examples.data.columns import Column, has_header, names_two_columns, sentence_columns
from ka_examples.data.lines import CorpusError, read_lines
from ka_examples.data.table import Rows, read_table, split, split_titles

Pair = tuple[str, str]
ROWS_OF_PREAMBLE = 10  # so many first rows are searched for a header under other text
OTHER_FORMATS = {  # by a file's first and last lines
    "JSON or JSON Lines": r'(?s)\s*[\[{][\s\[{]*".*[\]}]\s*',
    "XML (such as TMX)": r"(?si)\s*<(\?xml|!DOCTYPE|tmx|xliff|mteval|tu\b).*",
}


def read_corpus(paths: Sequence[Path], columns: Column = (), **form: Any) -> list[Pair]:
    """The pairs in one file or two, as the flags of these names say. Reports what it leaves out."""
    header = form.pop("header", None)
    files = " and ".join(map(str, paths))
    titles, rows = split_titles(read_rows(paths, **form))
    for line, title in titles.items():
        print(f"{files}, line {line}: left out a title, {''.join(title).strip()[:60]!r}.")
    cells: list[Column] = [*zip(*([*map(tidy, row)] for row in rows.values()), strict=True)]
    line, first = min(rows, default=1), [x[0] for x in cells]
    asked = columns if columns and len(paths) == 1 else ()
    by_name = not all(map(str.isdecimal, asked))
    names = first if (by_name or has_header(cells) if header is None else header) else []
    if names:
        print(f"{files}, line {line}: left out a header row, {names}.")
        cells = [x[1:] for x in cells]
    if header is not False:
        report_later_header(files, rows)
    chosen = pick(asked, names, len(cells)) if asked else sentence_columns(names, cells)
    if chosen is None:
        cause = "cannot tell which two columns hold the sentences"
        cause = f"{' and '.join(asked)} do not name two different columns" if asked else cause
        shown = "".join(f"\n  {i}: {cell[:60]}" for i, cell in enumerate(first, start=1))
        advice = "Choose two columns, by name or by number, with --columns SOURCE TARGET"
        raise CorpusError(f"{files}: {cause}. {advice}. The columns of line {line} are:{shown}")
    if chosen != [0, 1]:
        print(f"{files}: the source is column {chosen[0] + 1}, the target column {chosen[1] + 1}.")
    pairs = list(zip(cells[chosen[0]], cells[chosen[1]], strict=True)) if cells else []
    if not (whole := [pair for pair in pairs if all(pair)]):
        raise CorpusError(
            f"{files}: there is no pair of sentences from line {line} on. "
            "Each pair needs both a source and a target."
        )
    if one_sided := sum(any(pair) for pair in pairs) - len(whole):
        print(f"{files}: left out {one_sided} pairs that are empty on one side.")
    source, target = (sentence[:60] for sentence in whole[0])
    doubt = " If that is a title or a header, give --header." * (header is None and not names)
    print(f"{files}: read {len(whole)} pairs. The first is {source!r}, {target!r}.{doubt}")
    return whole


def report_later_header(files: str, rows: Rows) -> None:
    """A header under full rows may as well be a pair of a word list, so the user must decide."""
    top = dict(itertools.islice(rows.items(), ROWS_OF_PREAMBLE))
    counts = collections.Counter(cell for row in top.values() for cell in row)
    for line, row in [*top.items()][1:]:
        # A language's code that fills a column is no name.
        if names_two_columns([tidy(cell) for cell in row if counts[cell] == 1]):
            print(
                f"{files}, line {line}: {row} may be a header, but is read as a pair. "
                "If it is a header, delete the lines above it."
            )
            return


def read_rows(paths: Sequence[Path], delimiter: Any = None, encoding: Any = None) -> Rows:
    files = [read_lines(path, encoding) for path in paths]
    for name, pattern in OTHER_FORMATS.items():
        if all(re.fullmatch(pattern, "\n".join(lines[:20] + lines[-20:])) for lines in files):
            advice = "Give pairs as CSV or tab-separated text, or as two line-aligned files"
            raise CorpusError(f"{paths[0]}: this is {name}, which is not supported. {advice}.")
    if len(paths) == 1:
        return read_table(paths[0], files[0], delimiter)
    sides = [[*map("\t".join, split(*x, "\t").values())] for x in zip(paths, files, strict=True)]
    shorter, longer = sorted(sides, key=len)
    if "".join(longer[len(shorter) :]).strip():  # blank lines at the end misalign nothing
        raise CorpusError(
            f"{paths[0]} has {len(sides[0])} lines but {paths[1]} has {len(sides[1])}, so line "
            f"{len(shorter) + 1} has no partner. Line N of one must translate line N of the other."
        )
    return {i: [a, b] for i, (a, b) in enumerate(zip(*sides, strict=False), 1) if (a + b).strip()}


def pick(asked: Column, names: Column, count: int) -> list[int] | None:
    """The columns that `--columns` means, if each is one column and they differ."""
    known = [(str(i + 1), i) for i in range(count)] + [(x.lower(), i) for i, x in enumerate(names)]
    source, target = ({i for name, i in known if name == tidy(x).lower()} for x in asked)
    return [*source, *target] if len(source) == len(target) == 1 and source != target else None


def tidy(sentence: str) -> str:
    """Composes accents, so that both ways of typing é are one, and trims the ends."""
    return unicodedata.normalize("NFC", sentence).strip()
