"""The plain against the tiled path, by length: where `implementation="auto"` should switch."""

from benchmarks.attention import header, row
from benchmarks.cases import Case
from benchmarks.measure import measure

CASES = [
    *(Case(2048 // n, n, 512, causal=c) for c in (False, True) for n in (128, 256, 512, 1024)),
    *(Case(1024 // n, n, 256, additive=True) for n in (8, 16, 32, 64)),
]


def main() -> None:
    print(header("layer", "batch × length × width", "plain ÷ tiled time, graph mode", "with XLA"))
    for case in CASES:
        times = {key: m.ms for key, m in measure(["plain", "tiled"], case, 5).items()}
        ratios = (f"{times['plain', mode] / times['tiled', mode]:.2f}" for mode in ("graph", "XLA"))
        print(row(case.layer, case.size, *ratios), flush=True)


if __name__ == "__main__":
    main()
