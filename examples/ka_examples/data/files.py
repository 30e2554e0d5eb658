"""Saved files: a kill while writing leaves a whole one, and a damaged one is named."""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

PARTIAL = ".partial"


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Gives a scratch path for a file or a folder, and moves what is written there to `path`."""
    scratch = path.with_name(f".{path.name}{PARTIAL}")
    partial = scratch / path.name
    try:
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed process left
        scratch.mkdir(parents=True)
        yield partial
        for written in filter(Path.is_file, scratch.rglob("*")):
            with written.open("r+b") as file:
                os.fsync(file.fileno())
        if path.is_dir():  # a rename replaces a file, but no folder
            path.rename(scratch / "old")
        partial.replace(path)
    except (OSError, tf.errors.OpError) as error:
        reason = getattr(error, "strerror", None) or getattr(error, "message", error)
        sys.exit(f"Cannot write {path}: {reason}. Fix that, and run the same command again.")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def exit_if_unreadable(path: Path) -> Iterator[Path]:
    """Ends the script with a message if the block cannot load `path`."""
    try:
        yield path
    except Exception as error:  # each format's loader has errors of its own
        reason = str(getattr(error, "message", error)).strip().partition("\n")[0][:300]
        sys.exit(f"Cannot read {path}, which may be cut off or damaged. Copy it again. ({reason})")


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


def save_figure(path: Path, figure: Any) -> None:
    with atomic_write(path) as partial:
        figure.savefig(partial, dpi=110, bbox_inches="tight")
