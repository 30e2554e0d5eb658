"""One training step of self-attention by this package, Keras and, if installed, PyTorch."""

import argparse
import functools
import importlib.util
from pathlib import Path

from benchmarks.cases import LENGTHS, LONGEST_FOR_KERAS, TABLE, WINDOW, Case
from benchmarks.measure import Results, measure

COLOURS = {"ours": "C0", "Keras": "C3", "PyTorch": "C1", f"ours, window {WINDOW}": "C2"}


@functools.cache
def compare(case: Case, seconds: float) -> Results:
    sides = ["ours"]
    if case.length <= LONGEST_FOR_KERAS and not case.window:
        sides.append("Keras")
    if importlib.util.find_spec("torch") and not (case.additive or case.window):
        sides.append("PyTorch")
    return measure(sides, case, seconds if case in TABLE else seconds / 5)


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def header(*cells: str) -> str:
    return row(*cells) + "\n" + row(*["---"] * len(cells))


def summary(case: Case, results: Results) -> str:
    def best(side: str, field: str, modes: tuple[str, ...] = ("graph", "XLA")) -> float:
        return float(min(getattr(results[side, mode], field) for mode in modes))

    def gain(field: str, *modes: str) -> str:
        return f"{best('Keras', field, modes) / best('ours', field, modes):.2f}×"

    torch = results.get(("PyTorch", "eager"))
    return row(
        case.layer,
        case.size,
        *(f"{best(side, 'training_ms'):,.0f}" for side in ("ours", "Keras")),
        f"{torch.training_ms:,.0f}" if torch else "",
        *(gain(field, "graph", "XLA") for field in ("training_ms", "memory_mb")),
        *(gain(field, "graph") for field in ("training_ms", "memory_mb")),
    )


def details(case: Case, results: Results) -> list[str]:
    return [
        row(
            case.layer,
            case.size,
            ", ".join(key),
            *(f"{x:,.0f}" for x in m[:3]),
            f"{m.compile_s:.1f}",
        )
        for key, m in results.items()
    ]


def plot(sweep: dict[Case, Results], path: Path) -> None:
    from matplotlib.figure import Figure

    lines: dict[tuple[str, str], list[tuple[int, float, float]]] = {}
    for case, results in sweep.items():
        for (side, mode), m in results.items():
            name = f"{side}, window {case.window}" if case.window else side
            lines.setdefault((name, mode), []).append((case.length, m.training_ms, m.memory_mb))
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
    parser.add_argument("--seconds", type=float, default=25, help="to time each row for")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    sweep = [Case(1, n, 512, causal=True, window=w) for w in (None, WINDOW) for n in LENGTHS]
    figures = ("forward, ms", "training, ms", "memory, MB", "compiling, s")
    lines = [header("layer", "batch × length × width", "side, mode", *figures)]
    print(lines[0])
    for case in dict.fromkeys(TABLE + sweep):
        new = details(case, compare(case, args.seconds))
        print("\n".join(new), flush=True)
        lines += new
    times = ("ours, ms", "Keras, ms", "PyTorch, ms")
    gains = ("faster by", "less memory by", "faster in graph mode", "less memory in graph mode")
    top = [header("layer", "batch × length × width", *times, *gains)]
    top += [summary(case, compare(case, args.seconds)) for case in TABLE]
    print("\n" + "\n".join(top))
    (args.out / "results.md").write_text("\n".join([*top, "", *lines, ""]))
    plot({case: compare(case, args.seconds) for case in sweep}, args.out / "scaling.png")


if __name__ == "__main__":
    main()
