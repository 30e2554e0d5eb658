"""Settings and checks that belong to a script's process, and never to a library."""

import argparse
import ctypes
import importlib.util
import math
import platform
import signal
import sys
from collections.abc import Callable
from pathlib import Path


def run(main: Callable[[], None]) -> None:
    keep_freed_memory()
    try:
        main()
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def keep_freed_memory() -> None:
    """Stops glibc from handing large buffers back, only to fault them in again at the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_max, arena_max = -1, -2, -4, -8
        # One arena, because a thread's own cannot hold a buffer of more than 64 MB.
        options = {trim_threshold: 2**31 - 1, top_pad: 2**26, mmap_max: 0, arena_max: 1}
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def require(*modules: str, extra: str = "examples") -> None:
    """Stops now, and not after training, if an optional dependency is missing."""
    missing = [name.replace("_", "-") for name in modules if not importlib.util.find_spec(name)]
    if missing:
        sys.exit(
            f"This script needs {', '.join(missing)}. In a clone of keras_attention, run "
            f'`pip install ".[{extra}]"`.'
        )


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


def add_steps_argument(parser: argparse.ArgumentParser, default: int) -> None:
    advice = f"of training, for each model (default: {default})"
    parser.add_argument("--steps", type=positive_integer, default=default, help=advice)


def add_scale_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-scale", action="store_true", help="do not divide scores by √d")


def add_run_arguments(parser: argparse.ArgumentParser, out: str) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"default: {out}")
    parser.add_argument("--seed", type=integer(0, 2**32 - 1), default=0, help="default: 0")
