"""A text file as lines, however it was saved."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

# UTF-32's mark begins with UTF-16's, so it is tried first.
MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (b"",),
}
WORKBOOKS_AND_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\xfd7zXZ", b"BZh91AY")


class CorpusError(ValueError):
    """A file that cannot be read as a corpus. The message names the file and the cause."""


def read_lines(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CorpusError(f"{path}: {error.strerror}.") from None
    if data.startswith(b"\x1f\x8b"):
        data = decompress(path, data)
    if data.startswith(WORKBOOKS_AND_ARCHIVES):
        raise CorpusError(
            f'{path}: this is a workbook or an archive. Unpack it, or save it as "CSV UTF-8".'
        )
    # Joined files keep a mark at the start of each part, and DOS's `copy` adds a Ctrl-Z.
    text = decode(path, data).replace("\ufeff", "").removesuffix("\x1a")
    if not text.strip():
        raise CorpusError(f"{path}, line 1: there is nothing in this file.")
    # Not `splitlines`, which also splits at separators that can stand inside a sentence.
    lines = re.split(r"\r*\n" if "\n" in text else "\r", text)
    return [line.replace("\r", " ") for line in (lines[:-1] if lines[-1] == "" else lines)]


def decompress(path: Path, data: bytes) -> bytes:
    try:
        return gzip.decompress(data)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        try:
            line = zlib.decompressobj(wbits=31).decompress(data).count(b"\n") + 1
        except zlib.error:
            raise CorpusError(f"{path}: the gzip data is damaged ({error}).") from None
        raise CorpusError(
            f"{path}, line {line}: the gzip data is cut off or damaged here. Copy the file again."
        ) from None


def decode(path: Path, data: bytes) -> str:
    encoding = next(name for name, marks in MARKS.items() if data.startswith(marks))
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = data[: error.start].decode(encoding) + "\0"
    if "\0" in text:
        line = len(re.findall(r"\r*\n|\r", text[: text.index("\0")])) + 1
        raise CorpusError(
            f"{path}, line {line}: this is not UTF-8, nor UTF-16 with a byte-order mark. Save it "
            'with the encoding UTF-8 (in a spreadsheet, as "CSV UTF-8").'
        )
    return text
