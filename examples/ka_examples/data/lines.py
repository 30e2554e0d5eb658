"""A file, or standard input, as lines of text."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

WORKBOOKS_AND_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\xfd7zXZ", b"BZh91AY")
UNREADABLE = "\0"  # stands for bytes that do not decode, and is in no text of its own
codecs.register_error("mark", lambda error: (UNREADABLE, error.end))


class CorpusError(ValueError):
    """A file that cannot be read as a corpus. The message names the file and the cause."""


def stream_lines(name: object, stream: Any, encoding: str | None) -> Iterator[str]:
    """Each line of a binary stream, as it arrives."""
    number = 0
    try:
        stream = gzip.open(stream) if stream.peek().startswith(b"\x1f\x8b") else stream  # noqa: SIM115
        if (head := stream.peek(8)).startswith(WORKBOOKS_AND_ARCHIVES):
            raise CorpusError(
                f"{name}: this is a workbook or an archive. Unpack it, or save as CSV."
            )
        text = io.TextIOWrapper(stream, encoding or json.detect_encoding(head), "mark", "\n")
        for number, line in enumerate(text, start=1):
            # Joined files keep a mark at the start of each part, and DOS's `copy` adds a Ctrl-Z.
            if line := line.replace("\ufeff", "").removesuffix("\x1a"):
                only_cr = number == 1 and "\n" not in line  # else a CR inside a line is a space
                line = line.removesuffix("\n").rstrip("\r")
                yield from line.split("\r") if only_cr else [line.replace("\r", " ")]
    except (EOFError, zlib.error, gzip.BadGzipFile):
        cause = "the gzip data is cut off or damaged here. Copy the file again"
        raise CorpusError(f"{name}, line {number + 1}: {cause}.") from None
    except UnicodeError as error:
        raise CorpusError(f"{name}, line {number + 1}: {error}. Change --encoding.") from None


def misencoded(name: object, number: int, encoding: str | None) -> str:
    advice = "Name its encoding, as in --encoding windows-1252"
    return f"{name}, line {number}: this is not {encoding or 'UTF-8, 16 or 32'} text. {advice}."


def read_lines(path: Path, encoding: str | None) -> list[str]:
    try:
        with path.open("rb") as file:
            lines = list(stream_lines(path, file, encoding))
    except OSError as error:
        raise CorpusError(f"{path}: {error.strerror}.") from None
    if bad := next((i for i, line in enumerate(lines, start=1) if UNREADABLE in line), None):
        raise CorpusError(misencoded(path, bad, encoding))
    if not any(line.strip() for line in lines):
        raise CorpusError(f"{path}, line 1: there is nothing in this file.")
    return lines
