"""What position biases cost, what packing and padding save, and a cache that rolls."""

import time
from typing import Any

import numpy as np

from benchmarks.attention import header, row
from benchmarks.cases import HEAD_WIDTH, WINDOW, Case
from benchmarks.measure import in_process, in_turns, resident_mb

PAIRS: list[tuple[Case, dict[str, Any]]] = [
    (Case(1, 4096, 256, causal=True), {"bias": "RelativeBias"}),
    (Case(1, 4096, 256, causal=True), {"bias": "ALiBi"}),
    (Case(1, 8192, 256, causal=True), {"documents": 16}),
    (Case(8, 1024, 256), {"padded_from": 128}),
]
STEPS, BLOCK, SECONDS = 10_000, 1000, 25


def roll(xla: bool) -> list[tuple[float, float]]:
    """For each block of steps, the median step's milliseconds and the resident megabytes."""
    import tensorflow as tf

    import keras_attention as ka

    layer = ka.MultiHeadAttention(4, HEAD_WIDTH, sliding_window=WINDOW, rotary_base=10_000.0)
    x = tf.random.normal((1, 4 * HEAD_WIDTH))
    layer.build(x.shape, (1, None, x.shape[1]))
    step = tf.function(layer.step, jit_compile=xla, autograph=False)
    cache, blocks = layer.init_cache(1, WINDOW), []
    for _ in range(STEPS // BLOCK):
        times = [time.perf_counter()]
        for _ in range(BLOCK):
            output, cache = step(x, cache)
            times.append(time.perf_counter())
        blocks.append((1e3 * float(np.median(np.diff(times))), resident_mb("VmRSS")))
    if not np.isfinite(output).all():
        raise AssertionError("The cache filled.")
    return blocks


def main() -> None:
    ratios = (f"{what}, {mode}" for mode in ("graph", "XLA") for what in ("time", "memory"))
    print(header("layer", "batch × length × width", *ratios))
    for bare, features in PAIRS:
        case = Case(**bare._asdict() | features)
        results = in_turns({"with": ("ours", case), "without": ("ours", bare)}, SECONDS)
        cells = (
            getattr(results["with", mode], field) / getattr(results["without", mode], field)
            for mode in ("graph", "XLA")
            for field in ("ms", "memory_mb")
        )
        print(row(case.layer, case.size, *(f"{x:.2f}×" for x in cells)), flush=True)
    for mode in ("graph", "XLA"):
        first, *_, last = in_process(f"rolling, {mode}", roll, mode == "XLA")
        print(
            f"Rolling cache, {mode}: a step takes {first[0]:.2f} ms in the first {BLOCK:,} and "
            f"{last[0]:.2f} ms in the last of {STEPS:,}; memory grows {last[1] - first[1]:.1f} MB."
        )


if __name__ == "__main__":
    main()
