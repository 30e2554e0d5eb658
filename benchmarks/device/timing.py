"""Times several sides in one process, since a backend keeps all the memory of a GPU."""

import math
import time

import keras

from benchmarks.cases import Case
from benchmarks.measure import seconds_of
from benchmarks.sides import SIDES

LEAST_TURNS, LEAST_SECONDS = 3, 0.5


def quickest(case: Case, sides: list[str]) -> list[float]:
    """The milliseconds of each side's training step, in its quicker mode. The sides take turns."""
    keras.config.set_dtype_policy(case.dtype)
    works = [(side, work) for side in sides for work in SIDES[side](case).values()]
    keras.config.set_dtype_policy("float32")
    for _, work in works:
        work()  # compiles it
    best, turns, began = dict.fromkeys(sides, math.inf), 0, time.perf_counter()
    while turns < LEAST_TURNS or time.perf_counter() < began + LEAST_SECONDS:
        for side, work in works:
            best[side] = min(best[side], 1e3 * seconds_of(work))
        turns += 1
    return list(best.values())
