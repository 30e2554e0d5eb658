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
BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
UNREADABLE = "\0"  # stands for bytes that do not decode, and is in no text of its own
codecs.register_error("mark", lambda error: (UNREADABLE, error.end))


class CorpusError(ValueError):
    """A file that cannot be read as a corpus. The message names the file and the cause."""


def stream_lines(name: object, stream: Any, encoding: str | None) -> Iterator[str]:
    """Each line of a binary stream, as it arrives.

    A stray CR in a sentence is a space. But if one stretch between LFs holds as many CRs as there
    are such stretches, CR is the file's line end.
    """
    lines = lines_between_lfs(name, stream, encoding)
    for before, line in enumerate(lines):
        if "\r" in line:
            rest = [line, *lines]
            cr_ends_lines = max(x.count("\r") for x in rest) >= before + sum(map(bool, rest))
            for x in rest:
                yield from x.split("\r") if cr_ends_lines else [x.replace("\r", " ")]
        else:
            yield line


def lines_between_lfs(name: object, stream: Any, encoding: str | None) -> Iterator[str]:
    try:
        stream = gzip.open(stream) if stream.peek().startswith(b"\x1f\x8b") else stream  # noqa: SIM115
        if (head := stream.peek(8)).startswith(WORKBOOKS_AND_ARCHIVES):
            raise CorpusError(f"{name} is a workbook or an archive. Save it as CSV, or unpack it.")
        if not encoding or head.startswith(BYTE_ORDER_MARKS):
            encoding = json.detect_encoding(head)
        for line in io.TextIOWrapper(stream, encoding, "mark", "\n"):
            # Joined files keep a mark at the start of each part, and DOS's `copy` adds a Ctrl-Z.
            if line := line.replace("\ufeff", "").removesuffix("\x1a"):
                yield line.removesuffix("\n").rstrip("\r")
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise CorpusError(f"{name}: the gzip data is cut off or damaged. Copy it again.") from None
    except UnicodeError as error:
        raise CorpusError(f"{name}: {error}. Change --encoding.") from None


def misencoded(name: object, number: int, encoding: str | None) -> str:
    cause = f"{name}, line {number}: this is not {encoding or 'UTF-8, 16 or 32'} text"
    return f"{cause}. Fix the line, or name the file's encoding, as in --encoding windows-1252."


def read_lines(path: Path, encoding: str | None) -> list[str]:
    try:
        with path.open("rb") as file:
            lines = list(stream_lines(path, file, encoding))
    except OSError as error:
        raise CorpusError(f"{path}: {error.strerror}.") from None
    if bad := [i for i, line in enumerate(lines, start=1) if UNREADABLE in line]:
        raise CorpusError(misencoded(path, bad[0], encoding))
    return lines
