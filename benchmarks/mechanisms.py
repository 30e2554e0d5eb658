"""Training linear attention beside its rivals, and the steps of linear and latent attention."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.attention import header, row
from benchmarks.cases import HEAD_WIDTH, Case
from benchmarks.measure import Results, check_same, in_process, in_turns, processor
from benchmarks.modes import Modes, on_tensorflow
from benchmarks.sides import SIDES

WIDTH, LENGTH, SHORT, LONG = 512, 8192, 2048, 20_480
HEADS = WIDTH // HEAD_WIDTH
EARLY, LATE, CACHED = 100, 20_000, 4096  # positions
MODES, SECONDS, STEPS = ("graph", "XLA"), 20, 300


def linear(case: Case, naive: bool = False) -> Modes:
    import tensorflow as tf

    import keras_attention as ka
    from keras_attention._core.linear import attention, chunked, recurrence

    layer, x = ka.LinearAttention(case.heads, HEAD_WIDTH), tf.constant(case.arrays()[0])
    layer.build(x.shape)

    def attend(x: Any) -> Any:
        with mock.patch.object(
            attention, "chunked", recurrence.naive if naive else chunked.chunked
        ):
            return layer(x)

    return on_tensorflow(case, attend, x, layer.weights)


SIDES.update(linear=linear, naive=functools.partial(linear, naive=True))


def ratios(results: Results, name: str, other: str, field: str) -> str:
    each = {mode: [getattr(results[x, mode], field) for x in (name, other)] for mode in MODES}
    best = np.min(list(each.values()), axis=0)
    in_modes = ", ".join(f"{a / b:.1f}× in {mode}" for mode, (a, b) in each.items())
    return f"{best[0] / best[1]:.1f}× with each in its better mode ({in_modes})"


def training() -> None:
    entries = {
        "multi-head": ("ours", Case(1, LENGTH, WIDTH, causal=True)),
        "naive": ("naive", Case(1, LENGTH, WIDTH)),
        "linear": ("linear", Case(1, LENGTH, WIDTH)),
    }
    results = in_turns(entries, 3 * SECONDS)
    # Apart from the slow sides above, these two get many more turns.
    lengths = {
        "linear, short": ("linear", Case(1, SHORT, WIDTH)),
        "linear, long": ("linear", Case(1, LONG, WIDTH)),
    }
    results |= in_turns(lengths, 3 * SECONDS)
    both = {
        f"{x} in {mode}": results[x, mode].sample for x in ("naive", "linear") for mode in MODES
    }
    check_same(entries["linear"][1], both)
    columns = [(mode, field) for field in ("ms", "memory_mb") for mode in MODES]
    print(header("layer", "size", "graph, ms", "XLA, ms", "graph, MB", "XLA, MB"))
    for name, (_, case) in (entries | lengths).items():
        cells = (f"{getattr(results[name, mode], field):,.0f}" for mode, field in columns)
        print(row(name, case.size, *cells))
    for name in ("multi-head", "naive"):
        print(f"Time of {name} over linear:", ratios(results, name, "linear", "ms"))
    for field, what in (("ms", "Time"), ("memory_mb", "Memory")):
        growth = ratios(results, "linear, long", "linear, short", field)
        print(f"{what} of {LONG // SHORT} times the length:", growth, flush=True)


def median_steps(steps: list[Callable[[], Any]]) -> list[float]:
    """The milliseconds of each. They take turns in random order, so that all meet the same load."""
    times, random = np.zeros((STEPS, len(steps))), np.random.default_rng(0)
    for i, j in ((i, j) for i in range(STEPS) for j in random.permutation(len(steps))):
        steps[j]()  # or each would pay for what the one before it left in the processor's caches
        began = time.perf_counter()
        steps[j]()
        times[i, j] = time.perf_counter() - began
    return [1e3 * float(x) for x in np.median(times, axis=0)]


def stepping() -> list[str]:
    """A row for each layer's step under XLA, after it has really read that many positions."""
    import tensorflow as tf

    import keras_attention as ka

    x, linear = tf.random.normal((1, LATE, WIDTH)), ka.LinearAttention(HEADS, HEAD_WIDTH)
    latent = ka.LatentAttention(HEADS, HEAD_WIDTH, latent_dim=128, rotary_dim=32)
    multi_head = ka.MultiHeadAttention(HEADS, HEAD_WIDTH, rotary_base=10_000.0)
    linear.build(x.shape)
    for rival in (latent, multi_head):
        rival.build(x.shape, x.shape)
    cases: list[Any] = [(linear, EARLY), (linear, LATE), (latent, CACHED), (multi_head, CACHED)]
    steps: list[Callable[[], Any]] = []
    sizes = []
    for layer, position in cases:
        _, cache = layer.step(x[:, :position], layer.init_cache(1, position + 1))
        step = tf.function(layer.step, jit_compile=True, autograph=False)
        steps.append(functools.partial(step, x[:, :1], cache))
        if not np.isfinite(steps[-1]()[0]).all():
            raise AssertionError("The cache filled.")
        numbers = [y for y in cache if y is not None and y.dtype.is_floating]
        sizes.append(sum(math.prod(y.shape) for y in numbers))
    return [
        row(type(layer).__name__, f"{position:,}", f"{ms:.2f}", f"{size:,}")
        for (layer, position), ms, size in zip(cases, median_steps(steps), sizes, strict=True)
    ]


def main() -> None:
    print(processor())
    training()
    print(header("layer", "position", "a step, ms", "numbers in the cache"))
    print(*in_process("stepping", stepping), sep="\n")


if __name__ == "__main__":
    main()
