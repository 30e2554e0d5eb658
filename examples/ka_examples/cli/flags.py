"""The kinds of value that flags take, and the flags that several scripts have."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
    return float(text)


def integer(least: int, most: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, not {text}")
        return int(text)

    return whole_number


def positive_integer(text: str) -> int:
    positive_number(text)
    return int(text)


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """Its `--help` keeps the description's line breaks, so that example commands stay whole."""
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def add_steps_argument(parser: argparse.ArgumentParser, default: int) -> None:
    advice = f"the number of training steps for each model (default: {default})"
    parser.add_argument("--steps", type=positive_integer, default=default, help=advice)


def add_scale_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-scale",
        action="store_true",
        help="do not divide attention scores by √d (default: divide them)",
    )


def add_run_arguments(parser: argparse.ArgumentParser, out: str) -> None:
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help=f"the folder for the results (default: {out})"
    )
    parser.add_argument(
        "--seed", type=integer(0, 2**32 - 1), default=0, help="the random seed (default: 0)"
    )
