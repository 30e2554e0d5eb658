"""Settings and checks that belong to a script's process, and never to a library."""

import argparse
import ctypes
import importlib.util
import json
import math
import platform
import sys
import tempfile
from pathlib import Path
from typing import Any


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


def make_folder(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        sys.exit(f"Cannot write to {out}: {error.strerror}. Choose another folder with --out.")


def write_metrics(out: Path, metrics: dict[str, Any]) -> None:
    (out / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    print(f"Saved in {out}: {', '.join(sorted(path.name for path in out.iterdir()))}")


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
    return float(text)


def positive_integer(text: str) -> int:
    positive_number(text)
    return int(text)


def add_training_arguments(parser: argparse.ArgumentParser, out: str) -> None:
    def seed(text: str) -> int:
        if not 0 <= int(text) < 2**32:
            raise argparse.ArgumentTypeError(f"must be from 0 to {2**32 - 1}, not {text}")
        return int(text)

    parser.add_argument("--no-scale", action="store_true", help="do not divide scores by √d")
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"default: {out}")
    parser.add_argument("--seed", type=seed, default=0, help="default: 0")
