"""The derived step itself, which `Stepper` makes public and `Generator` searches over."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_attention._backend import compiling
from keras_attention._backend.few_rows import products_of_few_rows
from keras_attention._backend.portable import places
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._generation.step.model import Model
from keras_attention._generation.step.plan import Plan, Watch
from keras_attention._generation.strategies.general import SiteCache
from keras_attention._hooks.patching import intercepting


class Cache(NamedTuple):
    """Tensors alone, so that it can pass through any compiled function."""

    position: Tensor  # (batch,): each row's next one
    states: dict[int, Nest]  # for each site: batch-first, and changed by each step
    rows: tuple[list[Tensor], dict[int, Nest]]  # batch-first: the other inputs, and each site's
    shared: dict[int, Nest]  # the same for all rows


class DerivedStep(NamedTuple):
    model: Model
    plan: Plan

    def empty(self, others: list[Tensor], batch: Tensor, size: Tensor) -> Cache:
        """The model runs once on stand-ins, for all that the targets do not reach."""
        model = self.model
        length = size if self.plan.needs_whole_length else model.trial_length
        one, _ = model.encode(np.ones((1, 1), "int32"))
        targets = [ops.broadcast_to(x, (batch, length, *x.shape[2:])) for x in one]
        return self.prefill(others, targets, ops.zeros((batch,), "int32"), size, is_empty=True)

    def prefill(
        self,
        others: list[Tensor],
        targets: list[Tensor],
        read: Tensor,
        size: Tensor,
        watch: Watch | None = None,
        is_empty: bool = False,
    ) -> Cache:
        """A cache of `size` with the first `read` positions of each row, from one whole pass."""
        with compiling.unchanging(self.model.layer):
            found = self.plan.prefill(
                lambda: self.model(others, targets), read, size, watch, is_empty
            )
        states, rows, shared = ({n: x[i] for n, x in found.items()} for i in range(3))
        return Cache(read, states, (others, rows), shared)

    def step(self, targets: list[Tensor], cache: Cache, mask: Tensor = None) -> tuple[Any, Cache]:
        """The model's result for the next positions, and the cache after them."""
        steps, (others, rows) = ops.shape(targets[0])[1], cache.rows
        at = ops.expand_dims(cache.position, 1) + places(steps)
        caches = {n: SiteCache(x, rows[n], cache.shared[n]) for n, x in cache.states.items()}
        with compiling.unchanging(self.model.layer), products_of_few_rows(intercepting):
            result, caches = self.plan.step(lambda: self.model(others, targets, mask), caches, at)
        states = {n: x.state for n, x in caches.items()}
        return result, cache._replace(position=cache.position + steps, states=states)
