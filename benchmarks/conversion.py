"""The memory to train a Transformer block of Keras's layers, before and after `convert`."""

from benchmarks.attention import header, row
from benchmarks.cases import Case
from benchmarks.measure import measure


def main() -> None:
    results = measure(["block", "converted block"], Case(1, 4096, 512, causal=True), seconds=0)
    print(header("side, mode", "memory, MB"))
    for key, result in results.items():
        print(row(", ".join(key), f"{result.memory_mb:,.0f}"))


if __name__ == "__main__":
    main()
