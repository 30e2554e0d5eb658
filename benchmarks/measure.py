"""Times a function and reads its peak memory. Memory needs Linux with glibc."""

import ctypes
import functools
import gc
import logging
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


Results = dict[tuple[str, str], Measurement]  # by side and mode
MOST_ROUNDS = 12


def seconds_of(function: Callable[[], Any]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def resident_mb(field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


@functools.cache
def process_of(side: str) -> ProcessPoolExecutor:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging_off = functools.partial(logging.disable, logging.WARNING)
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), logging_off)


def in_process(side: str, function: Callable[..., Any], *arguments: Any) -> Any:
    return process_of(side).submit(function, *arguments).result()


# In a side's own process: the forward pass and the training step of its present case, by mode.
LOADED: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {}


def load(side: str, case: Case) -> dict[str, Measurement]:
    """Compiles each mode, and measures it once."""
    LOADED.clear()
    results = {}
    for mode, forward, step in SIDES[side](case):
        LOADED[mode] = forward, step
        began = time.perf_counter()
        tensors = step()
        first = time.perf_counter() - began
        sample = [np.ravel(x)[:: max(1, np.size(x.numpy()) // 4001)].copy() for x in tensors]
        del tensors
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or the first call's freed memory would hide the peak
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = resident_mb("VmRSS")
        training = seconds_of(step)
        memory = resident_mb("VmHWM") - before
        forward()
        times = (1e3 * seconds_of(forward), 1e3 * training)
        results[mode] = Measurement(*times, memory, max(0.0, first - training), sample)
    return results


def again(mode: str, best: Measurement) -> Measurement:
    forward, training = (1e3 * seconds_of(function) for function in LOADED[mode])
    return best._replace(
        forward_ms=min(forward, best.forward_ms), training_ms=min(training, best.training_ms)
    )


def in_turns(entries: dict[str, tuple[str, Case]], seconds: float) -> Results:
    """The quickest call of each named (side, case), as other load on a machine only adds time.

    Each has a process, and they take turns for about `seconds`, so that a slow spell meets all.
    """
    results = {
        (name, mode): measurement
        for name, entry in entries.items()
        for mode, measurement in in_process(name, load, *entry).items()
    }
    one_round = sum(m.forward_ms + m.training_ms for m in results.values()) / 1e3
    for _ in range(min(round(seconds / one_round), MOST_ROUNDS)):
        results = {key: in_process(key[0], again, key[1], best) for key, best in results.items()}
    return results


def measure(sides: list[str], case: Case, seconds: float) -> Results:
    """Several sides on one case, where they must agree."""
    results = in_turns({side: (side, case) for side in sides}, seconds)
    check_same(case, {" in ".join(key): result.sample for key, result in results.items()})
    return results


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
