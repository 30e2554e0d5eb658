"""Reads a parallel corpus: two line-aligned files, or one file of tab-separated pairs."""

import codecs
import gzip
import re
import unicodedata
import zlib
from collections.abc import Sequence
from pathlib import Path

Pair = tuple[str, str]


class CorpusError(ValueError):
    """A file that cannot be read as a corpus. The message names the file and the cause."""


def read_corpus(paths: Sequence[Path]) -> list[Pair]:
    """The pairs in one file or two. Those with an empty side are left out, and counted aloud."""
    pairs = read_pair_file(paths[0]) if len(paths) == 1 else read_aligned_files(*paths)
    pairs = [(tidy(source), tidy(target)) for source, target in pairs]
    whole = [pair for pair in pairs if all(pair)]
    names = " and ".join(map(str, paths))
    if not whole:
        raise CorpusError(f"{names}: there is no pair of sentences.")
    if one_sided := sum(any(pair) for pair in pairs) - len(whole):
        print(f"{names}: left out {one_sided} pairs that are empty on one side.")
    return whole


def read_aligned_files(source: Path, target: Path) -> list[Pair]:
    sources, targets = read_lines(source), read_lines(target)
    # Blank lines at the end of one file alone misalign nothing.
    longer, shorter = sorted((sources, targets), key=len, reverse=True)
    if any(line.strip() for line in longer[len(shorter) :]):
        raise CorpusError(
            f"{source} has {len(sources)} lines but {target} has {len(targets)}. "
            "Line N of one must translate line N of the other."
        )
    return list(zip(sources, targets, strict=False))


def read_pair_file(path: Path) -> list[Pair]:
    pairs = []
    for number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        if "\t" not in line:
            raise CorpusError(
                f"{path}, line {number}: there is no tab between source and target in "
                f"{line[:60]!r}. Give tab-separated pairs, or two line-aligned files."
            )
        source, target, *_ = line.split("\t")  # a third column often holds credits
        pairs.append((source, target))
    return pairs


def read_lines(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise CorpusError(f"{path}: the gzip data is cut off or damaged ({error}).") from None
    except OSError as error:
        raise CorpusError(f"{path}: {error.strerror}.") from None
    return split_lines(data, str(path))


def split_lines(data: bytes, name: str) -> list[str]:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    advice = "this is not UTF-8, nor UTF-16 with a byte-order mark. Save it as UTF-8."
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise CorpusError(f"{name}, line {number}: {advice}") from None
    if "\0" in text:
        number = text.count("\n", 0, text.index("\0")) + 1
        raise CorpusError(f"{name}, line {number}: {advice}")
    # Not `splitlines`, which also splits at separators that can stand inside a sentence.
    lines = re.split(r"\r*\n" if "\n" in text else "\r", text)
    return lines[:-1] if lines[-1] == "" else lines


def tidy(sentence: str) -> str:
    """Composes accents, so that both ways of typing é are one, and trims the ends."""
    return unicodedata.normalize("NFC", sentence).strip()
