"""Reads a parallel corpus: two line-aligned files, or one file of pairs."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ka_examples.data.columns import Column, header_rows, language_of, sentence_columns
from ka_examples.data.lines import CorpusError
from ka_examples.data.table import read_rows, split_titles

Pair = tuple[str, str]


class Corpus(list[Pair]):
    sides: Column = ()  # the source's and the target's language or name, where the files say


def read_corpus(
    paths: Sequence[Path], columns: Column = (), sides: Column = (), **form: Any
) -> Corpus:
    """The pairs in one file or two, as the flags say. `sides` gives another corpus's direction."""
    header, files = form.pop("header", None), " and ".join(map(str, paths))
    titles, rows = split_titles(read_rows(paths, **form))
    for line, title in titles.items():
        print(f"{files}, line {line}: left out a title, {''.join(title).strip()[:60]!r}.")
    table, lines = [[*map(normalize, row)] for row in rows.values()] or [["", ""]], [*rows] or [1]
    given = [normalize(x).lower() for x in columns or () if len(paths) == 1]
    if header is None and all(map(str.isdecimal, given)):
        header, doubt = header_rows([*zip(*table, strict=True)])
        if doubt is not None:
            cause = f"{files}, line {lines[doubt]}: cannot tell whether {table[doubt]} is a header"
            if_so = "delete the lines above it" if doubt else "give --header"
            if_not = "--header" if header else "--no-header"
            raise CorpusError(f"{cause}. If it is, {if_so}. If it is a pair, give {if_not}.")
    if names := [] if header is False else table[0]:
        print(f"{files}, line {lines[0]}: left out a header row, {names}.")
    # Files that were joined repeat their header.
    cells: list[Column] = [*zip(*(row for row in table if row != names), strict=True)]
    suffixes = [language_of(Path(x.name.removesuffix(".gz")).suffix) or "" for x in paths]
    found = [language_of(x) or x.lower() for x in names] or suffixes
    numbers = [str(i + 1) for i in range(len(table[0]))]
    chosen = pick(given, names, numbers) if given else sentence_columns(names, cells)
    chosen = (pick(sides, found) or chosen) if sum(map(any, cells)) > 1 else [0, 1]
    if chosen is None:
        shown = "".join(f"\n  {i}: {cell[:60]}" for i, cell in enumerate(table[0], start=1))
        cause = f"{files}: cannot tell which two columns are {' and '.join(given) or 'the text'}"
        advice = "Choose them, by name or by number, with --columns SOURCE TARGET"
        raise CorpusError(f"{cause}. {advice}. The columns of line {lines[0]} are:{shown}")
    pairs = list(zip(cells[chosen[0]], cells[chosen[1]], strict=True)) if cells else []
    if not (corpus := Corpus(filter(all, pairs))):
        raise CorpusError(f"{files}: there is no pair with both a source and a target.")
    if one_sided := sum(map(any, pairs)) - len(corpus):
        print(f"{files}: left out {one_sided} pairs that are empty on one side.")
    print(f"{files}: read {len(corpus)} pairs. The first is {[x[:60] for x in corpus[0]]}.")
    corpus.sides = [found[i] for i in chosen] if len(found) > 1 else ()
    return corpus


def pick(given: Column, *namings: Column) -> list[int] | None:
    """The two columns that are given, if each is one column and they differ."""
    known = [(i, name.lower()) for names in namings for i, name in enumerate(names) if name]
    found = [{i for i, name in known if name == x} for x in given]
    return [*found[0], *found[1]] if [*map(len, found)] == [1, 1] and found[0] != found[1] else None


def normalize(sentence: str) -> str:
    """Composes accents, so that both ways of typing é are one, and trims the ends."""
    return unicodedata.normalize("NFC", sentence).strip()
