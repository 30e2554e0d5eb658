"""Training an `AttentionRNN` that computes its tanh again, beside one that keeps it."""

from benchmarks.attention import header, row
from benchmarks.cases import Case
from benchmarks.measure import measure

SIZES = [(32, 20), (8, 128), (8, 512)]


def main() -> None:
    figures = ("ms", '`"plain"`, ms', "MB", '`"plain"`, MB')
    print(header("batch × length × width", "mode", *figures))
    for size in SIZES:
        case = Case(*size, 128, additive=True, decoder=True)
        results = measure(["ours", "plain"], case, seconds=20)
        for mode in ("graph", "XLA"):
            pair = results["ours", mode], results["plain", mode]
            cells = [*(m.ms for m in pair), *(m.memory_mb for m in pair)]
            print(row(case.size, mode, *(f"{x:,.0f}" for x in cells)), flush=True)


if __name__ == "__main__":
    main()
