"""Times a function and reads its peak memory. Memory needs Linux with glibc."""

import ctypes
import gc
import multiprocessing
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.cases import Case
from benchmarks.sides import SIDES


class Measurement(NamedTuple):
    forward_ms: float
    training_ms: float
    memory_mb: float
    compile_s: float
    sample: list[np.ndarray]  # of the output and of each gradient


def best_seconds(function: Callable[[], Any], budget: float) -> float:
    """The quickest of the calls that fill `budget` seconds: three or more, unless very slow.

    Other load on a machine only ever adds time, so the quickest call varies least.
    """
    times: list[float] = []
    while sum(times) < budget or (len(times) < 3 and sum(times) < 4 * budget):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return min(times)


def resident_mb(field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def measure(side: str, case: Case, seconds: float) -> dict[str, Measurement]:
    results = {}
    for mode, forward, step in SIDES[side](case):
        began = time.perf_counter()
        tensors = step()
        first = time.perf_counter() - began
        sample = [np.ravel(x)[:: max(1, np.size(x.numpy()) // 4001)].copy() for x in tensors]
        del tensors
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or the first call's freed memory would hide the peak
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = resident_mb("VmRSS")
        training = best_seconds(step, seconds)
        memory = resident_mb("VmHWM") - before
        forward()
        results[mode] = Measurement(
            1e3 * best_seconds(forward, seconds / 4),
            1e3 * training,
            memory,
            max(0.0, first - training),
            sample,
        )
    return results


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def check_same(case: Case, samples: dict[str, list[np.ndarray]]) -> None:
    """Raises unless every side's output and gradients match the first side's."""
    (first, expected), *others = samples.items()
    # The key bias's gradient is zero but for rounding, so it has no size of its own to go by.
    floor = 1e-3 * max(np.abs(x).max() for x in expected[2:])
    for name, sample in others:
        for i, (a, b) in enumerate(zip(sample, expected, strict=True)):
            size = max(np.abs(b).max(), floor if i >= 2 else 0)
            if not np.abs(a - b).max() <= 2e-3 * size:
                raise AssertionError(f"{case}: result {i} of {name} differs from that of {first}.")
