"""Draws an experiment from the metrics of one run, or of several seeds: mean and range."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ka_examples.data.files import save_figure

Runs = list[dict[str, Any]]


def panels(columns: int, **options: Any) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(min(4.8 * columns, 12), 3.4), layout="constrained")
    axes = figure.subplots(1, columns, **options)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def gather(runs: Runs, *keys: str) -> np.ndarray:
    """One entry of each run's metrics, stacked."""
    entries: list[Any] = runs
    for key in keys:
        entries = [entry[key] for entry in entries]
    return np.array(entries)


def curve(ax: Any, x: Any, seeds: np.ndarray, label: str, **style: Any) -> None:
    (line,) = ax.plot(x, seeds.mean(axis=0), label=label, **style)
    ax.fill_between(x, seeds.min(axis=0), seeds.max(axis=0), color=line.get_color(), alpha=0.2)


def bars(ax: Any, runs: Runs, group: str, labels: dict[str, str], title: str) -> None:
    """One bar for each label and encoder."""
    for offset, encoder in zip((-0.2, 0.2), runs[0]["encoders"], strict=True):
        seeds = np.array([gather(runs, "encoders", encoder, group, key) for key in labels])
        mean = seeds.mean(axis=1)
        spread = np.abs([mean - seeds.min(axis=1), seeds.max(axis=1) - mean])
        places = np.arange(len(labels)) + offset
        drawn = ax.barh(places, mean, 0.38, xerr=spread, label=f"{encoder} encoder", alpha=0.7)
        ax.bar_label(drawn, fmt="%.2f", padding=3)
    ax.set_yticks(range(len(labels)), labels.values())
    ax.invert_yaxis()
    ax.set(title=title, xlim=(0, 1.25), xticks=[0, 0.5, 1])


def by_length(runs: Runs) -> Any:
    figure, axes = panels(2, sharey=True)
    first = runs[0]
    for ax, measure, title in zip(
        axes, ("exact", "symbols"), ("sequences copied exactly", "symbols right"), strict=True
    ):
        for name, model in first["copying"].items():
            label = f"{name} ({model['parameters'] / 1000:.0f}k weights)"
            curve(ax, first["lengths"], gather(runs, "copying", name, measure), label, marker=".")
        ax.axvspan(first["longest_trained"], max(first["lengths"]), color="0.93", zorder=0)
        ax.set(title=title, xlabel="length (grey: longer than in training)", ylim=(-0.03, 1.03))
    axes[0].legend(frameon=False, fontsize=9, loc=(0.22, 0.4))
    return figure


def beyond_training(runs: Runs) -> Any:
    figure, axes = panels(2, sharey=True)
    tasks = (("copying", "lengths", "letters"), ("translating", "clauses", "clauses"))
    for ax, (task, sizes, unit) in zip(axes, tasks, strict=True):
        x = runs[0][sizes]
        for name, marker in zip(runs[0][task], "osD^vx", strict=False):
            curve(ax, x, gather(runs, task, name, "exact"), name, marker=marker, fillstyle="none")
        ax.set(title=task, xlabel=f"{unit} (trained on up to {x[0]})", xscale="log")
        ax.set_xticks(x, x)
        ax.minorticks_off()
    axes[0].set(ylabel="exactly right", ylim=(-0.03, 1.03))
    figure.legend(
        *axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=6,
        frameon=False,
        fontsize=9,
    )
    return figure


def by_position(runs: Runs) -> Any:
    figure, (copying, recall) = panels(2, sharey=True)
    probed = runs[0]["probed"]
    positions = 1 + np.arange(len(runs[0]["copying"][probed]["by_position"]))
    for name, colour in (("attention", "C0"), (probed, "C2")):
        curve(copying, positions, gather(runs, "copying", name, "by_position"), name, color=colour)
    for name, colour in zip(runs[0]["recall"], ("C2", "C4"), strict=True):
        curve(recall, positions, gather(runs, "recall", name), name, color=colour)
    for ax, title in ((copying, "copying"), (recall, f"recall of one position, {probed}")):
        ax.axhline(1 / 26, color="0.5", linestyle=":", label="chance")
        ax.set(title=title, xlabel="position", ylim=(-0.03, 1.03))
        ax.legend(frameon=False, fontsize=9)
    copying.set_ylabel("symbols right")
    return figure


def softmax(runs: Runs) -> Any:
    titles = {
        "variance": "variance of the scores",
        "max_weight": "largest weight",
        "entropy": "entropy, in nats",
        "gradient": "gradient (median norm)",
    }
    (figure, axes), widths = panels(4), runs[0]["widths"]
    for ax, (measure, title) in zip(axes, titles.items(), strict=True):
        for name in runs[0]["softmax"]:
            curve(ax, widths, gather(runs, "softmax", name, measure), name, marker=".")
        scale = "log" if measure in ("variance", "gradient") else "linear"
        ax.set(title=title, xlabel="d", xscale="log", yscale=scale)
        ax.set_xticks(widths[::2], widths[::2])
        ax.minorticks_off()
    axes[0].plot(widths, widths, "k:", linewidth=1, label="theory: 1, and d")
    axes[0].plot(widths, np.ones(len(widths)), "k:", linewidth=1)
    axes[0].legend(frameon=False, fontsize=9)
    return figure


def learning(runs: Runs) -> Any:
    figure, axes = panels(2, sharey=True)
    for ax, (d, scores) in zip(axes, runs[0]["learning"].items(), strict=True):
        for name, result in scores.items():
            curve(ax, result["steps"], gather(runs, "learning", d, name, "accuracy"), name)
        ax.set(title=f"d = {d}", xlabel="step", ylim=(-0.03, 1.03))
    axes[0].set_ylabel("held-out lookups right")
    axes[0].legend(frameon=False, fontsize=9)
    return figure


def weights(runs: Runs) -> Any:
    figure, axes = panels(4)
    alignment = {"attention": "top weight", "diagonal": "diagonal", "chance": "chance"}
    bars(axes[0], runs, "alignment", alignment, "finds the known word")
    elision = {"article": '"the"', "noun": '"man"', "rest": "the rest"}
    bars(axes[1], runs, "the_man", elision, 'weight for "l\'"')
    bars(axes[2], runs, "exact_match", {"average": "average", "top": "top alone"}, "exact match")
    removal = {"rank_correlation": "rank\ncorrelation", "same_top": "same\ntop word"}
    bars(axes[3], runs, "removal", removal, "weight against effect")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def by_pairs(runs: Runs) -> Any:
    figure, axes = panels(2, sharey=True)
    for ax, (width, models) in zip(axes, runs[0]["recall"].items(), strict=True):
        for name, style in zip(models, ("-", "-", "-", "--"), strict=False):
            right = gather(runs, "recall", width, name, "right")
            curve(ax, 1 + np.arange(right.shape[1]), right, name, linestyle=style)
        ax.set(title=f"heads of {width}: a state of {int(width) ** 2} numbers a layer")
        ax.set(xlabel="pairs so far", ylim=(-0.03, 1.03))
    axes[0].set_ylabel("values recalled")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    return figure


FIGURES: dict[str, dict[str, Callable[[Runs], Any]]] = {
    "bottleneck": {"length.png": by_length, "position.png": by_position},
    "length-test": {"length-test.png": beyond_training},
    "recall": {"recall.png": by_pairs},
    "scaling": {"softmax.png": softmax, "learning.png": learning},
    "weights": {"weights.png": weights},
}


def draw(runs: Runs, out: Path) -> None:
    for name, make in FIGURES[runs[0]["script"]].items():
        save_figure(out / name, make(runs))
