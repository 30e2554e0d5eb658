"""Self-attention by this package and by Keras, on each backend that is installed."""

import argparse
import functools
import importlib.util
from pathlib import Path

from benchmarks.cases import LENGTHS, LONGEST_FOR_KERAS, TABLE, WINDOW, Case
from benchmarks.measure import Results, in_process, matmul_rate, measure, processor

COLOURS = {"ours": "C0", "Keras": "C3", f"ours, window {WINDOW}": "C2"}


@functools.cache
def compare(case: Case, seconds: float) -> Results:
    sides = ["ours"]
    if case.length <= LONGEST_FOR_KERAS and not case.window:
        sides.append("Keras")
    return measure(sides, case, seconds if case in TABLE else seconds / 5)


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def header(*cells: str) -> str:
    return row(*cells) + "\n" + row(*["---"] * len(cells))


def summary(case: Case, results: Results, rate: float) -> str:
    """Each side at its better mode."""

    def best(side: str, field: str) -> float:
        return float(min(getattr(m, field) for key, m in results.items() if key[0] == side))

    ours, theirs = best("ours", "ms"), best("Keras", "ms")
    memory = best("Keras", "memory_mb") / max(best("ours", "memory_mb"), 1)
    return row(
        case.layer,
        case.size,
        *(f"{ms:,.{int(ms < 10)}f}" for ms in (ours, theirs)),
        f"{theirs / ours:.2f}×",
        "" if case.eager else f"{memory:.1f}×",
        "" if case.eager else f"{case.operations / (ours / 1e3) / rate:.0%}",
    )


def details(case: Case, results: Results) -> list[str]:
    return [
        row(case.layer, case.size, ", ".join(key), *(f"{x:,.1f}" for x in m[:3]))
        for key, m in results.items()
    ]


def plot(sweep: dict[Case, Results], path: Path) -> None:
    from matplotlib.figure import Figure

    lines: dict[tuple[str, str], list[tuple[int, float, float]]] = {}
    for case, results in sweep.items():
        for (side, mode), m in results.items():
            name = f"{side}, window {case.window}" if case.window else side
            lines.setdefault((name, mode), []).append((case.length, m.ms, m.memory_mb))
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle("One training step of causal multi-head attention, batch 1, width 512")
    axes = figure.subplots(1, 2)
    for column, (ax, label) in enumerate(zip(axes, ("time (ms)", "peak memory (MB)"), strict=True)):
        for (name, mode), points in lines.items():
            lengths, *figures = zip(*points, strict=True)
            style = "o--" if mode == "graph" else "o-"
            ax.loglog(lengths, figures[column], style, color=COLOURS[name], label=f"{name}, {mode}")
        ax.set(xlabel="length", ylabel=label)
        ax.set_xticks(LENGTHS, map(str, LENGTHS))
        ax.set_xticks([], minor=True)
        ax.grid(alpha=0.3)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="default: runs/bench")
    parser.add_argument("--seconds", type=float, default=15, help="to time each row for")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    sweep = [Case(1, n, 512, causal=True, window=w) for w in (None, WINDOW) for n in LENGTHS]
    table = [case for case in TABLE if importlib.util.find_spec(case.backend)]
    lines = [header("layer", "batch × length × width", "side, mode", "ms", "MB", "compiling, s")]
    print(lines[0])
    rate = 0.0
    for case in dict.fromkeys(table + sweep):
        new = details(case, compare(case, args.seconds))
        print("\n".join(new), flush=True)
        lines += new
        rate = max(rate, in_process("ours", matmul_rate) if case in TABLE[:4] else 0)
    gains = ("faster by", "less memory by", "share of the matmul rate")
    top = [f"{processor()}, at {rate / 1e9:.0f} GFLOP/s of float32 matmul.\n"]
    top += [header("layer", "batch × length × width", "ours, ms", "Keras, ms", *gains)]
    top += [summary(case, compare(case, args.seconds), rate) for case in table]
    print("\n" + "\n".join(top))
    (args.out / "results.md").write_text("\n".join([*top, "", *lines, ""]))
    plot({case: compare(case, args.seconds) for case in sweep}, args.out / "scaling.png")


if __name__ == "__main__":
    main()
