"""Files as rows of cells: tab-separated text, a spreadsheet's CSV, or two line-aligned files."""

import csv
import itertools
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from ka_examples.data.lines import CorpusError, read_lines

Rows = dict[int, list[str]]  # by the number of the line that each begins on
CELL = r'(?:"((?:[^"]++|"")*+)"|([^"\t\n]*+))[\t\n]'  # quoted, or bare
JSON_OR_XML = r'(?si)\s*([\[{][\s\[{]*".*[\]}]\s*|<(\?xml|!DOCTYPE|tmx|xliff|mteval|tu\b).*)'
csv.field_size_limit(2**31 - 1)


def read_rows(paths: Sequence[Path], delimiter: str = "", encoding: str | None = None) -> Rows:
    files = [read_lines(path, encoding) for path in paths]
    if all(re.fullmatch(JSON_OR_XML, "\n".join(lines[:20] + lines[-20:])) for lines in files):
        advice = "Give pairs as CSV or tab-separated text, or as two line-aligned files"
        raise CorpusError(f"{paths[0]} is JSON, JSON Lines or XML, which are not read. {advice}.")
    if len(paths) == 1:
        return read_table(paths[0], files[0], delimiter)
    sides = [*map(read_side, paths, files)]
    shorter, longer = sorted(sides, key=len)
    if "".join(longer[len(shorter) :]).strip():  # blank lines at the end misalign nothing
        cause = f"{paths[0]} has {len(sides[0])} lines, but {paths[1]} has {len(sides[1])}"
        raise CorpusError(f"{cause}. Line N of one must translate line N of the other.")
    return {i: [a, b] for i, (a, b) in enumerate(zip(*sides, strict=False), 1) if (a + b).strip()}


def read_side(path: Path, lines: list[str]) -> list[str]:
    """One of two line-aligned files. A table is refused: its rows would pass for sentences."""
    for delimiter in "\t,;" if ".csv" in path.suffixes else "\t":
        widths = [sum(map(bool, x)) for x in csv.reader(lines[:100], delimiter=delimiter)]
        if statistics.median_low([*filter(None, widths)] or [1]) > 1:
            advice = "Two files must have one sentence on each line. Join tables of pairs into one"
            raise CorpusError(f"{path} has columns, divided by tabs or as in CSV. {advice}.")
    return [*map("\t".join, split(path, lines, "\t").values())]


def read_table(path: Path, lines: list[str], delimiter: str | None) -> Rows:
    """The rows that are not blank. All but any titles have one width."""
    if stated := re.fullmatch(r'"?sep=(.)"?', "".join(lines[:1])):  # as Excel writes it
        lines, delimiter = ["", *lines[1:]], delimiter or stated[1]
    counts = {x: sum(x in line for line in lines) for x in "\t,;"}
    # Tabs are rare in sentences, so where many lines have one, it is the delimiter.
    tabs = counts["\t"] >= min(sum(bool(x.strip()) for x in lines) / 2, max(counts.values()))
    readings, errors = [], []
    for x in delimiter or ("\t" if tabs else sorted(",;", key=lambda x: -counts[x])):
        try:
            readings.append(aligned(path, split(path, lines, x), x))
        except CorpusError as error:
            errors.append(error)
    if len(readings) > 1:
        cause = "both commas and semicolons could separate the columns. Choose with --delimiter"
        raise CorpusError(f"{path}, line {min(readings[0], default=1)}: {cause}.")
    if not readings:
        raise errors[0]
    return readings[0]


def split(path: Path, lines: list[str], delimiter: str) -> Rows:
    literal = delimiter not in ",;" and not spreadsheet_quoted(lines, delimiter)
    options = {"delimiter": delimiter, "quotechar": None if literal else '"', "strict": True}
    reader = csv.reader((x + "\n" for x in lines), skipinitialspace=True, **options)  # type: ignore[arg-type]
    rows, first = {}, 1
    try:
        for cells in reader:
            rows[first], first = [x.replace("\n", " ").strip() for x in cells], reader.line_num + 1
    except csv.Error:
        cause = 'a cell\'s quotation marks do not pair up. In CSV, write "He said ""yes"""'
        raise CorpusError(f"{path}, line {first}: {cause}, or use tabs.") from None
    return rows


def spreadsheet_quoted(lines: list[str], delimiter: str) -> bool:
    """Whether all quotation marks stand where a spreadsheet puts them, for one of its reasons."""
    text = "\n".join([*lines, ""]).replace(delimiter, "\t")
    if '"' not in text or not re.fullmatch(f"(?:{CELL})*+", text):
        return False
    quoted, bare = zip(*re.findall(CELL, text), strict=True)
    if any("\n" in cell and ("\t" in cell or "\t" not in text) for cell in quoted):
        return False  # a quotation that runs over several pairs
    words = "".join(cell for cell in bare if cell.strip() and not cell.isdigit())
    return not words or bool(set("".join(quoted)) & set('"\t\n' + "," * ("," not in words)))


def split_titles(rows: Rows) -> tuple[Rows, Rows]:
    """The first rows that fill only one cell, unless they are half of all, and the other rows."""
    titles = dict(itertools.takewhile(lambda x: sum(map(bool, x[1])) == 1, rows.items()))
    if 2 * len(titles) >= len(rows):
        return {}, rows
    return titles, {line: cells for line, cells in rows.items() if line not in titles}


def aligned(path: Path, rows: Rows, delimiter: str) -> Rows:
    """Refuses a row of another width: where its source ends would be a guess."""
    titles, rows = split_titles({line: x for line, x in rows.items() if any(x)})
    name = "tab" if delimiter == "\t" else repr(delimiter)
    usual = min(statistics.multimode(map(len, rows.values())), default=0)
    used = max((i + 1 for row in rows.values() for i, x in enumerate(row[:usual]) if x), default=0)
    for line, cells in sorted(rows.items(), key=lambda row: len(row[1]) > 1):
        if len(cells) == 1:
            cause = f"there is no {name} in {cells[0][:60]!r}, so the line has only one column"
            advice = "Set --delimiter, or give the sources and the targets as two files"
            raise CorpusError(f"{path}, line {line}: {cause}. {advice}.")
        if len(cells) < used or any(cells[usual:]):
            cause = f"there are {len(cells)} columns, where other lines have {usual}"
            advice = f"If a sentence contains a {name}, put the sentence in double quotes"
            raise CorpusError(f"{path}, line {line}: {cause}. {advice}.")
    return titles | {line: cells[: max(used, 2)] for line, cells in rows.items()}
