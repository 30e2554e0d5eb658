"""The seeds of hashed dropout and of sampling."""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import keras
from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.gradients import is_recomputing
from keras_attention._backend.modes import random_seed, replica_id
from keras_attention._backend.tensors import Tensor
from keras_attention._core.dropout import Draws, Dropout, fold_in
from keras_attention._hooks.patching import holding

FIXED: ContextVar[tuple[Any, Tensor]] = ContextVar("fixed seed", default=(None, None))


def read_seed_option(seed: Any, draws: bool) -> tuple[int | None, Any]:
    """Checks a layer's `seed`, and returns it with a `SeedGenerator` (None unless `draws`)."""
    seed = None if seed is None else checks.integer("seed", seed, minimum=0)
    return seed, keras.random.SeedGenerator(seed) if draws else None


def draw_dropout(seed: Any, rate: float, shape: tuple[Tensor, ...]) -> Dropout | None:
    return Dropout(rate, Draws.of(read_seed(seed), shape)) if rate else None


def read_seed(seed: Any) -> Tensor:
    """Returns the seed as an int32 scalar. A `SeedGenerator` or None gives a new one each time."""
    if isinstance(seed, keras.random.SeedGenerator):
        return next_seed(seed)
    if seed is None:
        check_first_draw()
        return random_seed()
    seed = checks.integer_or_tensor("seed", seed, minimum=0)
    return ops.convert_to_tensor(seed % 2**31 if isinstance(seed, int) else seed, "int32")


def next_seed(generator: Any, advance: Callable[[Any], Tensor] = lambda x: x.next()) -> Tensor:
    """Advances `generator`, and returns an int32 scalar.

    Sampling passes a thread-safe `advance`. Dropout keeps Keras's, which has fewer operations.
    """
    owner, fixed = FIXED.get()
    if owner is generator:
        return fixed
    check_first_draw()
    state = ops.cast(advance(generator), "int32")
    seed, replica = fold_in(state[0], state[1]), replica_id()
    # Replicas mirror the generator, and would all drop the same positions.
    return seed if replica is None else fold_in(seed, replica)


def check_first_draw() -> None:
    if is_recomputing():
        raise ValueError(
            "`keras.remat` runs a layer again in the backward pass, where its dropout or noise "
            "would draw other numbers, and the gradients would be wrong. Keep this layer outside "
            '`remat` and `RematScope`, or give it no dropout. `implementation="tiled"` saves the '
            "memory of the attention weights without `remat`."
        )


def fixed_seed(generator: Any, seed: Tensor) -> contextlib.AbstractContextManager[None]:
    """Makes `next_seed(generator)` return `seed`, as a compiled loop cannot advance a generator."""
    return holding(FIXED, (generator, seed))
