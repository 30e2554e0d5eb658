"""The command line and the folder that every experiment has."""

import argparse
from pathlib import Path
from typing import Any

from ka_examples import process
from ka_examples.experiments import figures
from ka_examples.runs import Run


class Experiment:
    def __init__(
        self, name: str, about: str | None, steps: int, also: tuple[str, ...] = ()
    ) -> None:
        """`also` names any pictures that the script draws itself."""
        parser = argparse.ArgumentParser(description=about)
        process.add_steps_argument(parser, default=steps)
        process.add_run_arguments(parser, out=f"runs/{name}")
        args = parser.parse_args()
        process.require("matplotlib", extra="plot")
        self.seed, self.steps, self.out = args.seed, args.steps, args.out or Path("runs") / name
        self._command = {"script": name, "seed": self.seed, "steps": self.steps}
        self._run = Run(self.out, self._command, (*figures.FIGURES[name], *also))

    def finish(self, **results: Any) -> None:
        metrics = {**self._command, **results}
        figures.draw([metrics], self.out)
        self._run.finish(metrics)
