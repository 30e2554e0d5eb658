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
BYTE_ORDER_MARKS = {  # UTF-32's come first, as one of them begins with one of UTF-16's
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: "UTF-8",
}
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
    number = 0
    try:
        stream = gzip.open(stream) if stream.peek().startswith(b"\x1f\x8b") else stream  # noqa: SIM115
        if (head := stream.peek(8)).startswith(WORKBOOKS_AND_ARCHIVES):
            raise CorpusError(
                f"{name}: this is a workbook or an archive. Save it as CSV, or unpack it."
            )
        if encoding:
            check_mark(name, head, encoding)
        text = io.TextIOWrapper(stream, encoding or json.detect_encoding(head), "mark", "\n")
        for number, line in enumerate(text, start=1):  # noqa: B007  (the errors below use it)
            # Joined files keep a mark at the start of each part, and DOS's `copy` adds a Ctrl-Z.
            if line := line.replace("\ufeff", "").removesuffix("\x1a"):
                yield line.removesuffix("\n").rstrip("\r")
    except (EOFError, zlib.error, gzip.BadGzipFile):
        cause = "the gzip data is cut off or damaged here. Copy the file again"
        raise CorpusError(f"{name}, line {number + 1}: {cause}.") from None
    except UnicodeError as error:
        raise CorpusError(f"{name}, line {number + 1}: {error}. Change --encoding.") from None


def check_mark(name: object, head: bytes, encoding: str) -> None:
    """Refuses an `encoding` that the file's own byte order mark contradicts."""
    mark = next(filter(head.startswith, BYTE_ORDER_MARKS), b"")
    if mark.decode(encoding, "replace") not in ("", "\ufeff"):
        cause = f"the file has the byte order mark of {BYTE_ORDER_MARKS[mark]}, not {encoding}"
        advice = "Leave out --encoding, and save any other files as UTF-8"
        raise CorpusError(f"{name}, line 1: {cause}. {advice}.")


def misencoded(name: object, number: int, encoding: str | None, alone: bool = False) -> str:
    """The message for a line that does not decode. It is `alone` if all the others do."""
    cause = f"{name}, line {number}: this is not {encoding or 'UTF-8, 16 or 32'} text"
    if alone:
        return f"{cause}, though every other line is. Fix or delete this line."
    return (
        f"{cause}. If all the text has another encoding, name it, as in --encoding windows-1252. "
        "Otherwise fix the lines that are not valid."
    )


def read_lines(path: Path, encoding: str | None) -> list[str]:
    try:
        with path.open("rb") as file:
            lines = list(stream_lines(path, file, encoding))
    except OSError as error:
        raise CorpusError(f"{path}: {error.strerror}.") from None
    if bad := [i for i, line in enumerate(lines, start=1) if UNREADABLE in line]:
        alone = len(bad) == 1 < sum(map(bool, lines))
        raise CorpusError(misencoded(path, bad[0], encoding, alone))
    if not any(line.strip() for line in lines):
        raise CorpusError(f"{path}, line 1: there is nothing in this file.")
    return lines
