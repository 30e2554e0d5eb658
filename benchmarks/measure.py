"""Times a function and reads its peak memory. Memory needs Linux with glibc."""

import ctypes
import functools
import gc
import logging
import math
import multiprocessing
import os
import platform
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.cases import Case
from benchmarks.modes import Modes, cpu_info
from benchmarks.sides import SIDES


class Measurement(NamedTuple):
    ms: float
    memory_mb: float
    compile_s: float
    sample: list[np.ndarray]  # of the output and of each gradient


Results = dict[tuple[str, str], Measurement]  # by side and mode
MOST_ROUNDS = 30
LEAST_SECONDS = 0.05  # of one turn
WEIGHING = "weighing"  # the process in which every side's memory is measured


def seconds_of(function: Callable[[], Any]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def resident_mb(field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def reset_peak() -> float:
    """Gives the megabytes that are in use now."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or an earlier call's freed memory would hide the peak
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    return resident_mb("VmRSS")


def start(side: str, backend: str) -> None:
    os.environ.update(KERAS_BACKEND=backend, TF_CPP_MIN_LOG_LEVEL="3")
    if side == WEIGHING:  # oneDNN's pool of freed memory would hide any peak
        os.environ["TF_ONEDNN_USE_SYSTEM_ALLOCATOR"] = "1"
    logging.disable(logging.WARNING)


@functools.cache
def process_of(side: str, backend: str) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start, (side, backend))


def in_process(
    side: str, function: Callable[..., Any], *arguments: Any, backend: str = "tensorflow"
) -> Any:
    return process_of(side, backend).submit(function, *arguments).result()


LOADED: Modes = {}  # in a side's own process: its present case


def load(side: str, case: Case) -> dict[str, Measurement]:
    """Compiles each mode, and measures it once."""
    import keras

    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(case.dtype)
    LOADED.clear()
    LOADED.update(SIDES[side](case))
    results = {}
    for mode, work in LOADED.items():
        began = time.perf_counter()
        tensors = work()
        first = time.perf_counter() - began
        flat = (np.asarray(x).astype("float32").ravel() for x in tensors)
        sample = [x[:: max(1, x.size // 4001)].copy() for x in flat]
        del tensors
        before = reset_peak()
        seconds = seconds_of(work)
        memory = resident_mb("VmHWM") - before
        results[mode] = Measurement(1e3 * seconds, memory, max(0.0, first - seconds), sample)
    return results


def again(mode: str, best_ms: float) -> float:
    calls = math.ceil(1e3 * LEAST_SECONDS / best_ms)
    return min(best_ms, *(1e3 * seconds_of(LOADED[mode]) for _ in range(calls)))


def matmul_rate() -> float:
    """The most operations a second that any library here reaches, in float32."""
    import tensorflow as tf

    x = np.ones((2048, 2048), "float32")
    y, xla = tf.constant(x), tf.function(tf.matmul, jit_compile=True)
    products = [lambda: x @ x, lambda: y @ y, lambda: xla(y, y)]
    return 2 * len(x) ** 3 / min(seconds_of(product) for product in products for _ in range(8))


def processor() -> str:
    name = re.findall(r"model name\s*: (.*)", cpu_info()) or [platform.machine()]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} cores of {name[0]}"


def in_turns(entries: dict[str, tuple[str, Case]], seconds: float) -> Results:
    """The quickest call of each named (side, case), as other load on a machine only adds time.

    Each has a process, and they take turns for about `seconds`, so that a slow spell meets all.
    """
    results: Results = {}
    for name, (side, case) in entries.items():
        timed = weighed = in_process(name, load, side, case, backend=case.backend)
        if case.backend == "tensorflow":
            weighed = in_process(WEIGHING, load, side, case)
        results |= {(name, x): timed[x]._replace(memory_mb=weighed[x].memory_mb) for x in timed}
    one_round = sum(max(m.ms / 1e3, LEAST_SECONDS) for m in results.values())
    for _ in range(min(round(seconds / one_round), MOST_ROUNDS)):
        for (name, mode), best in results.items():
            ms = in_process(name, again, mode, best.ms, backend=entries[name][1].backend)
            results[name, mode] = best._replace(ms=ms)
    return results


def measure(sides: list[str], case: Case, seconds: float) -> Results:
    """Several sides on one case, where they must agree."""
    results = in_turns({side: (side, case) for side in sides}, seconds)
    # In graph mode a CPU sums bfloat16 in bfloat16, and Keras's own gradients are 15% off.
    exact = [key for key in results if case.dtype == "float32" or key[1] == "XLA"]
    check_same(case, {" in ".join(key): results[key].sample for key in exact})
    return results


def check_same(case: Case, samples: dict[str, list[np.ndarray]]) -> None:
    """Raises unless every side's output and gradients match the first side's."""
    (first, expected), *others = samples.items()
    # The key bias's gradient is zero but for rounding, so it has no size of its own to go by.
    floor = 1e-3 * max((np.abs(x).max() for x in expected[2:]), default=0)
    tolerance, floor = (2e-3, floor) if case.dtype == "float32" else (5e-2, 1e3 * floor)
    for name, sample in others:
        for i, (a, b) in enumerate(zip(sample, expected, strict=True)):
            size = max(np.abs(b).max(), floor if i >= 2 else 0)
            if not np.abs(a - b).max() <= tolerance * size:
                raise AssertionError(f"{case}: result {i} of {name} differs from that of {first}.")
