"""Reads and writes the table of families in `docs/migration.md`."""

import keras_hub

from tests.helpers import ROOT

IS_COLAB = f"keras-hub=={keras_hub.__version__}" in (ROOT / "tests/installs/colab.txt").read_text()
PAGE = ROOT / "docs/migration.md"
COLUMNS = ("Generator", "Colab", "own cache", "convert", "maps")
RULE = "| --- " * (1 + len(COLUMNS)) + "|\n"  # no other table of the page has as many columns


def read():
    """The page's text before the table's rows, the rows by family, and the text after them."""
    before, rule, rest = PAGE.read_text("utf-8").partition(RULE)
    body, gap, after = rest.partition("\n\n")
    lines = (line[2:-2].split(" | ") for line in body.splitlines())
    rows = {name: dict(zip(COLUMNS, cells, strict=True)) for name, *cells in lines}
    return before + rule, rows, gap + after


def write(family, cells):
    before, rows, after = read()
    rows[family] = rows.get(family, dict.fromkeys(COLUMNS, "absent")) | cells
    lines = [f"| {x} | {' | '.join(rows[x].values())} |" for x in sorted(rows, key=str.lower)]
    PAGE.write_text(before + "\n".join(lines) + after, "utf-8")
