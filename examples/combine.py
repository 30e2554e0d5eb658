"""Draws one experiment's figures from several seeds, and prints each number's mean and range."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ka_examples.cli import process  # isort: skip  (first: it readies the process for Keras)

import numpy as np

from ka_examples.experiments import figures


def summary(entries: list[Any], name: str = "") -> Iterator[str]:
    """A line for each number or list of numbers, from the same entry of every run."""
    if isinstance(entries[0], dict):
        for key in entries[0]:
            yield from summary([entry[key] for entry in entries], f"{name}/{key}".lstrip("/"))
    elif not isinstance(entries[0], str):
        columns = np.reshape(entries, (len(entries), -1)).T
        ranges = (f" ({x.min():.4g} to {x.max():.4g})" * bool(np.ptp(x)) for x in columns)
        cells = (f"{x.mean():.4g}{spread}" for x, spread in zip(columns, ranges, strict=True))
        yield f"{name}: {', '.join(cells)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="DIR", help="finished runs' --out")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the figures")
    args = parser.parse_args()
    process.require("matplotlib", extra="plot")
    runs = []
    for folder in args.runs:
        try:
            runs.append(json.loads((folder / "metrics.json").read_text()))
        except (OSError, ValueError):
            parser.error(f"{folder} holds no finished run: it has no readable metrics.json")
    kinds = {(run.get("script"), run.get("steps")) for run in runs}
    if len(kinds) > 1 or runs[0].get("script") not in figures.FIGURES:
        parser.error(f"give runs of one experiment, {[*figures.FIGURES]}, with the same --steps")
    if (args.out / "run.json").exists():
        parser.error(f"{args.out} holds a run, with figures of its own: choose another --out")
    print(*summary(runs), sep="\n")
    figures.draw(runs, args.out)


if __name__ == "__main__":
    process.run(main)
