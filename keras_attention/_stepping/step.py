"""The derived step itself, which `Stepper` makes public and `Generator` searches over."""

from typing import Any, NamedTuple

from keras import ops

from keras_attention._backend import compiling
from keras_attention._backend.few_rows import products_of_few_rows
from keras_attention._backend.portable import places
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._hooks.patching import intercepting
from keras_attention._stepping.model import SequenceModel
from keras_attention._stepping.padded_queries import PaddingWatch, Risks
from keras_attention._stepping.plan import Plan
from keras_attention._stepping.strategies.general import SiteCache

FAILED = -1  # the position of a row whose outputs can no longer be right


class Cache(NamedTuple):
    """Tensors alone, so that it can pass through any compiled function."""

    position: Tensor  # (batch,): each row's next one
    states: dict[int, Nest]  # for each site: batch-first, and changed by each step
    rows: tuple[list[Tensor], dict[int, Nest]]  # batch-first: the other inputs, and each site's
    shared: dict[int, Nest]  # the same for all rows


def failed_unless(is_sound: Tensor | None, position: Tensor) -> Tensor:
    return position if is_sound is None else ops.where(is_sound, position, FAILED)


class DerivedStep(NamedTuple):
    model: SequenceModel
    plan: Plan
    risks: Risks

    def empty(self, others: list[Tensor], batch: Tensor, size: Tensor) -> Cache:
        """The model runs once on stand-ins, for all that the targets do not reach."""
        model = self.model
        length = size if self.plan.needs_whole_length else model.trial_length
        one, _ = model.encode(model.trial_tokens[:1, :1])
        targets = [ops.broadcast_to(x, (batch, length, *x.shape[2:])) for x in one]
        return self.prefill(others, targets, ops.zeros((batch,), "int32"), size, is_empty=True)

    def prefill(
        self,
        others: list[Tensor],
        targets: list[Tensor],
        read: Tensor,
        size: Tensor,
        is_empty: bool = False,
    ) -> Cache:
        """A cache of `size` with the first `read` positions of each row, from one whole pass."""
        model, padding = self.model, PaddingWatch(self.risks, ops.zeros_like(read))
        watch = padding if self.risks and not is_empty else None
        with compiling.unchanging(model.layer):
            found = self.plan.prefill(lambda: model(others, targets), read, size, watch, is_empty)
        states, rows, shared = ({n: x[i] for n, x in found.items()} for i in range(3))
        return Cache(failed_unless(padding.is_sound, read), states, (others, rows), shared)

    def step(self, targets: list[Tensor], cache: Cache, mask: Tensor = None) -> tuple[Any, Cache]:
        """The model's result for the next positions, and the cache after them.

        The result is wrong in each row whose position is then `FAILED`, and it stays so.
        """
        model, steps, (others, rows) = self.model, ops.shape(targets[0])[1], cache.rows
        start = ops.maximum(cache.position, 0)
        at, padding = ops.expand_dims(start, 1) + places(steps), PaddingWatch(self.risks, start)
        caches = {n: SiteCache(x, rows[n], cache.shared[n]) for n, x in cache.states.items()}
        with compiling.unchanging(model.layer), products_of_few_rows(intercepting):
            result, caches = self.plan.step(
                lambda: model(others, targets, mask, at),
                caches,
                at,
                padding if self.risks else None,
            )
        position = failed_unless(
            cache.position >= 0, failed_unless(padding.is_sound, start + steps)
        )
        states = {n: x.state for n, x in caches.items()}
        return result, cache._replace(position=position, states=states)
