"""The list of kernels. Each says what it supports, and the first that supports a problem runs it.

They know no score or modifier by name.
"""

from collections.abc import Callable
from typing import NamedTuple

import keras

from keras_attention._backend.modes import is_for_xla
from keras_attention._core.attention import Attended, attention
from keras_attention._core.kernels import blocked, capped, filled, fused, one_query
from keras_attention._core.kernels.tiled import gradient as tiled
from keras_attention._core.problem import Problem

IMPLEMENTATIONS = ("auto", "plain", "tiled")


class Kernel(NamedTuple):
    """Both functions take a problem, and the `implementation` that the user asked for."""

    name: str
    backends: tuple[str, ...] | None  # None for all
    supports: Callable[[Problem, str], bool]
    run: Callable[[Problem, str], Attended]


PLAIN = Kernel("plain", None, lambda *_: True, lambda problem, _: attention(problem))
KERNELS = [
    Kernel("one query", None, one_query.supports, one_query.run),
    Kernel("filled", ("tensorflow with XLA",), filled.supports, filled.run),
    Kernel("capped", ("tensorflow with XLA",), capped.supports, capped.run),
    Kernel("fused", ("torch", "jax"), fused.supports, fused.run),
    Kernel("tiled", ("tensorflow",), tiled.supports, tiled.run),
    Kernel("blocked", ("torch", "jax", "numpy"), blocked.supports, blocked.run),
    PLAIN,
]


def kernel_for(problem: Problem, implementation: str) -> Kernel:
    if implementation == "plain" or 0 in (*problem.query.shape, *problem.key.shape):
        return PLAIN
    backend = keras.backend.backend()
    names = {backend, f"{backend} with XLA"} if is_for_xla() else {backend}
    here = [x for x in KERNELS if x.backends is None or names & {*x.backends}]
    if implementation == "tiled" and all(x.backends is None for x in here):
        raise ValueError(
            f'Keras\'s {backend} backend has no tiled path. Use `implementation="auto"`.'
        )
    return next(kernel for kernel in here if kernel.supports(problem, implementation))
