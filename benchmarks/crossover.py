"""The plain against the tiled path, by length: where `implementation="auto"` should switch."""

from benchmarks.attention import header, row
from benchmarks.cases import Case
from benchmarks.measure import best_seconds, in_own_process
from benchmarks.sides import SIDES

CASES = [
    *(Case(2048 // n, n, 512, causal=c) for c in (False, True) for n in (128, 256, 512, 1024)),
    *(Case(1024 // n, n, 256, additive=True) for n in (8, 16, 32, 64)),
]


def report() -> None:
    print(header("layer", "batch × length × width", "plain ÷ tiled time, graph mode", "with XLA"))
    for case in CASES:
        seconds = {}
        for side in ("plain", "tiled"):
            for mode, _, step in SIDES[side](case):
                step()
                seconds[side, mode] = best_seconds(step, 0.7)
        ratios = (f"{seconds['plain', m] / seconds['tiled', m]:.2f}" for m in ("graph", "XLA"))
        print(row(case.layer, case.size, *ratios), flush=True)


if __name__ == "__main__":
    in_own_process(report)
