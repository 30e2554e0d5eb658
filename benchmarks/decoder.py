"""Training a GRU decoder with Bahdanau's attention, beside the same loop in PyTorch."""

import sys

from benchmarks.attention import header, row
from benchmarks.cases import Case
from benchmarks.measure import check_same, in_turns, processor

SIZES = [(64, 30, 256), (16, 150, 256), (32, 20, 128), (8, 512, 128)]


def main(seconds: float = 10) -> None:
    print(processor())
    print(
        header("batch × length × width", "graph, ms", "XLA, ms", "PyTorch, ms", "faster by", "MB")
    )
    for size in SIZES:
        case = Case(*size, additive=True, decoder=True)
        sides = {"ours": ("ours", case), "PyTorch": ("PyTorch", case._replace(backend="torch"))}
        results = in_turns(sides, seconds)
        check_same(case, {" in ".join(key): x.sample for key, x in results.items()})
        *ours, theirs = results.values()
        best = min(ours, key=lambda x: x.ms)
        times = (f"{x.ms:,.0f}" for x in results.values())
        memory = f"{best.memory_mb:,.0f} against {theirs.memory_mb:,.0f}"
        print(row(case.size, *times, f"{theirs.ms / best.ms:.2f}×", memory), flush=True)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
