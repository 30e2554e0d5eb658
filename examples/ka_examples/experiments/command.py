"""The command line and the folder that every experiment has."""

from pathlib import Path
from typing import Any

from ka_examples.cli import flags, process
from ka_examples.cli.runs import Run
from ka_examples.experiments import figures


class Experiment:
    def __init__(
        self,
        name: str,
        about: str | None,
        steps: int,
        also: tuple[str, ...] = (),
        other: tuple[str, int] | None = None,
    ) -> None:
        """`also` names any pictures that the script draws itself.

        `other` is the name and the steps of a second experiment, which a flag of that name picks.
        """
        parser = flags.new_parser(about)
        flags.add_steps_argument(parser, default=steps)
        flags.add_run_arguments(parser, out=f"runs/{name}")
        if other:
            advice = (
                f"run the {other[0]} experiment instead. --steps then defaults to {other[1]}, "
                f"and --out to runs/{other[0]}"
            )
            parser.add_argument(f"--{other[0]}", action="store_true", dest="other", help=advice)
            if parser.parse_args().other:
                name = other[0]
                parser.set_defaults(steps=other[1])
        args = parser.parse_args()
        process.require("matplotlib", extra="plot")
        self.name, self.seed, self.steps = name, args.seed, args.steps
        self.out = args.out or Path("runs") / name
        self._command = {"script": name, "seed": self.seed, "steps": self.steps}
        self._run = Run(self.out, self._command, (*figures.FIGURES[name], *also))

    def finish(self, **results: Any) -> None:
        metrics = {**self._command, **results}
        figures.draw([metrics], self.out)
        self._run.finish(metrics)
