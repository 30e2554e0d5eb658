"""Lines as rows of cells: tab-separated text, or a spreadsheet's CSV."""

import csv
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ka_examples.data.lines import CorpusError

DELIMITERS = {"\t": "tab", ",": "comma", ";": "semicolon"}
QUOTED = r'"(?:[^"]++|"")*+"'
CELL = re.compile(rf'(?:({QUOTED})|([^"\t\n]*+))[\t\n]')


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(path: Path, lines: list[str]) -> list[Row]:
    """The rows that are not blank. Each has at least two cells."""
    if stated := re.fullmatch(r'"?sep=([\t,;])"?', lines[0]):  # Excel's way to name a delimiter
        return checked(path, split_as_csv(path, ["", *lines[1:]], stated[1]), stated[1])
    filled = [line for line in lines if line.strip()]
    shares = {x: sum(x in line for line in filled) / len(filled) for x in DELIMITERS}
    # Tabs are rare in sentences, so where many lines have one, it is the delimiter.
    if shares["\t"] >= min(0.5, max(shares.values())):
        return checked(path, split_at_tabs(path, lines), "\t")
    readings, errors = [], []
    for delimiter in sorted(",;", key=lambda x: -shares[x]):
        try:
            readings.append(checked(path, split_as_csv(path, lines, delimiter), delimiter))
        except CorpusError as error:
            errors.append(error)
    if len(readings) > 1:
        raise CorpusError(
            f"{path}, line {readings[0][0].line}: both commas and semicolons divide every line "
            'into columns. Say which is meant, with a first line "sep=," or "sep=;".'
        )
    if not readings:
        raise errors[0]
    return readings[0]


def read_column(path: Path, lines: list[str]) -> list[str]:
    """One sentence a line, without the quotation marks that a spreadsheet may have added."""
    return ["\t".join(row.cells) for row in split_at_tabs(path, lines)]


def split_at_tabs(path: Path, lines: list[str]) -> list[Row]:
    if spreadsheet_quoted(lines):
        return split_as_csv(path, lines, "\t")
    return [Row(number, line.split("\t")) for number, line in enumerate(lines, start=1)]


def spreadsheet_quoted(lines: list[str]) -> bool:
    """Whether the quotation marks of tab-separated text wrap cells, or belong to its sentences.

    They wrap cells only if all stand where a spreadsheet puts them, and for one of its reasons.
    """
    text = "\n".join([*lines, ""])
    if '"' not in text:
        return False
    quoted, bare, position = [], [], 0
    while position < len(text):
        if not (cell := CELL.match(text, position)):
            return False
        position = cell.end()
        if cell[1]:
            quoted.append(cell[1][1:-1])
        elif cell[2].strip() and not cell[2].isdigit():
            bare.append(cell[2])
    if any("\n" in cell and ("\t" in cell or "\t" not in text) for cell in quoted):
        return False  # a quotation that runs over several pairs
    reasons = '"\t\n' + ("" if any("," in cell for cell in bare) else ",")
    return not bare or any(reason in cell for cell in quoted for reason in reasons)


def split_as_csv(path: Path, lines: list[str], delimiter: str) -> list[Row]:
    whole_lines = (line + "\n" for line in lines)
    reader = csv.reader(whole_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, first = [], 1
    try:
        for cells in reader:
            rows.append(Row(first, [cell.replace("\n", " ") for cell in cells]))
            first = reader.line_num + 1
    except csv.Error as error:
        raise CorpusError(
            f"{path}, line {first}: a cell's quotation marks do not pair up, or it is far too long "
            f'({error}). In CSV, write "He said ""yes""", or else separate pairs with tabs.'
        ) from None
    return rows


def checked(path: Path, rows: list[Row], delimiter: str) -> list[Row]:
    """Refuses a row of another width: where its source ends would be a guess."""
    rows, name = [row for row in rows if "".join(row.cells).strip()], DELIMITERS[delimiter]
    for line, cells in rows:
        if len(cells) == 1:
            raise CorpusError(
                f"{path}, line {line}: there is no {name} between source and target in "
                f"{cells[0][:60]!r}, which is one column. Give pairs that are separated by tabs, "
                "commas or semicolons, or two line-aligned files."
            )
    widths = Counter(len(row.cells) for row in rows)
    usual = max(widths, key=lambda width: (widths[width], -width), default=0)
    used = max((i + 1 for row in rows for i, x in enumerate(row.cells[:usual]) if x), default=0)
    for line, cells in rows:
        if len(cells) < used or "".join(cells[usual:]).strip():
            raise CorpusError(
                f"{path}, line {line}: there are {len(cells)} columns, where other lines have "
                f"{usual}. Give every line as many, and quote a sentence that holds a {name}."
            )
    return [Row(line, cells[: max(used, 2)]) for line, cells in rows]
