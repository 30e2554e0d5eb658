"""The seeds of hashed dropout, from a layer's `SeedGenerator`."""

import contextlib
from contextvars import ContextVar
from typing import Any

from keras import ops

from keras_attention._backend.modes import replica_id
from keras_attention._backend.tensors import Tensor
from keras_attention._core.dropout import fold_in
from keras_attention._hooks.patching import holding

FIXED: ContextVar[tuple[Any, Tensor]] = ContextVar("fixed seed", default=(None, None))


def next_seed(generator: Any) -> Tensor:
    """Advances `generator`, and returns an int32 scalar."""
    owner, fixed = FIXED.get()
    if owner is generator:
        return fixed
    state = ops.cast(generator.next(), "int32")
    seed, replica = fold_in(state[0], state[1]), replica_id()
    # Replicas mirror the generator, and would all drop the same positions.
    return seed if replica is None else fold_in(seed, replica)


def fixed_seed(generator: Any, seed: Tensor) -> contextlib.AbstractContextManager[None]:
    """For the body of a compiled loop, where a generator cannot advance."""
    return holding(FIXED, (generator, seed))
