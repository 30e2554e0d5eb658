"""Time and memory that translate.py takes to prepare a corpus, and one ten times its size."""

import argparse
import importlib
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import in_process, resident_mb

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))  # `ka_examples` removes it


def enlarge(paths: list[Path], times: int, out: Path) -> int:
    """Each further copy shuffles the words of its sentences, so that the pairs differ."""
    from ka_examples.data.corpus import read_corpus

    pairs, rng = read_corpus(paths), random.Random(0)
    with out.open("w", encoding="utf-8") as file:
        for copy in range(times):
            for pair in pairs:
                sides = [rng.sample(x, len(x)) if copy else x for x in map(str.split, pair)]
                print(*map(" ".join, sides), sep="\t", file=file)
    return times * len(pairs)


def prepare(path: Path) -> tuple[float, float]:
    """All from the file to the first batch: seconds, and the rise of peak memory in MB."""
    from ka_examples.data import translation
    from ka_examples.training import translator
    from ka_examples.training.settings import for_corpus
    from ka_examples.training.speed import Speed

    importlib.import_module("tensorflow_text")
    before, began = resident_mb("VmRSS"), time.perf_counter()
    splits = translation.from_files([path], None, None, seed=0)
    splits.fingerprint()
    settings = for_corpus(splits.train, "bahdanau", 15, Speed(1e11))
    tokenizer = translation.learn_tokenizer(splits.train, settings.vocabulary_size)
    batches, _ = translator.batches(splits, tokenizer, settings, seed=0)
    next(iter(batches))
    return time.perf_counter() - began, resident_mb("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="+", type=Path, help="one file of pairs, or two files")
    args = parser.parse_args()
    rows = ["| pairs | seconds | memory, MB |", "| --- | --- | --- |"]
    with tempfile.TemporaryDirectory() as folder:
        for times in (1, 10):
            path = Path(folder) / "pairs.tsv"
            count = enlarge(args.corpus, times, path)
            seconds, memory = in_process(f"{times} times", prepare, path)
            rows.append(f"| {count:,} | {seconds:.1f} | {memory:.0f} |")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
