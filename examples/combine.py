"""Combines runs of one experiment that were made with different seeds.

    python examples/combine.py runs/recall-0 runs/recall-1 --out figures

It prints the mean and the range of every metric, and draws them. The runs can
come from bottleneck.py, recall.py, scaling.py or weights.py.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ka_examples.cli import process  # isort: skip  (first: it readies the process for Keras)

import numpy as np

from ka_examples.cli import flags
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
    parser = flags.new_parser(__doc__)
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="DIR", help="the --out folder of each finished run"
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder for the figures (required)",
    )
    args = parser.parse_args()
    process.require("matplotlib", extra="plot")
    runs = []
    for folder in args.runs:
        try:
            runs.append(json.loads((folder / "metrics.json").read_text()))
        except (OSError, ValueError):
            parser.error(f"{folder} has no readable metrics.json. Give a finished run's folder")
    kinds = {(run.get("script"), run.get("steps")) for run in runs}
    if len(kinds) > 1 or runs[0].get("script") not in figures.FIGURES:
        parser.error(
            "the runs must all come from the same experiment, with the same --steps. "
            f"The experiments are {', '.join(figures.FIGURES)}"
        )
    if (args.out / "run.json").exists():
        parser.error(
            f"{args.out} holds a run, whose figures would be replaced. Choose another --out"
        )
    print(*summary(runs), sep="\n")
    figures.draw(runs, args.out)


if __name__ == "__main__":
    process.run(main)
