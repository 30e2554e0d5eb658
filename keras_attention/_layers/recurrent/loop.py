"""The loop over a decoder's steps. It gives each step a seed, and collects the steps' losses."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from keras import ops

from keras_attention._arguments import inputs
from keras_attention._backend.after_the_loop import weight_gradients_after
from keras_attention._backend.keras_private import all_layers, taking_losses
from keras_attention._backend.modes import mean_of_replicas
from keras_attention._backend.scan import scan
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._base.seeds import fixed_seed, next_seed
from keras_attention._core.dropout import fold_in
from keras_attention._hooks.patching import holding, intercepting

# Inside a loop, this collects the losses that are to be averaged over all the unpadded steps.
STEP_LOSSES: ContextVar[list[Tensor] | None] = ContextVar("step losses", default=None)


def run_steps(
    layer: Any,
    step: Callable[..., tuple[Nest, list[Tensor]]],
    state: Nest,
    sequences: dict[str, Tensor | None],
    output_specs: list[Any],
    generator: Any,
) -> tuple[Nest, list[Tensor]]:
    """Runs `step(state, query_offset=t, **slices)` for each step t of the `sequences`.

    A compiled loop can neither advance a seed `generator` nor add a loss. So every step's seed is
    derived from one draw before the loop. The steps' losses are summed inside the loop, and added
    to `layer` after it.
    """
    given = {name: x for name, x in sequences.items() if x is not None}
    first = next(iter(given.values()))
    deferring = weight_gradients_after(first, intercepting)
    seed = None if generator is None else next_seed(generator)
    has_losses = [False, False]  # those that are summed, and those that are averaged

    def one_step(t: Tensor, carry: Nest, slices: list[Tensor]) -> tuple[Nest, list[Tensor]]:
        state, totals = carry
        averaged: list[Tensor] = []
        with (
            fixed_seed(generator, None if seed is None else fold_in(seed, t)),
            holding(STEP_LOSSES, averaged),
            taking_losses(parts) as summed,
            deferring(t),
        ):
            state, outputs = step(state, query_offset=t, **dict(zip(given, slices, strict=True)))
        totals = list(totals)
        for i, losses in enumerate((summed, averaged)):
            for loss in losses:
                totals[i], has_losses[i] = totals[i] + ops.cast(ops.sum(loss), "float32"), True
        return (state, tuple(totals)), outputs

    parts, start = all_layers(layer), (state, (ops.zeros((), "float32"),) * 2)
    (state, totals), outputs = scan(one_step, start, list(given.values()), output_specs, layer)
    if has_losses[0]:
        layer.add_loss(totals[0])
    if has_losses[1]:
        layer.add_loss(totals[1] / count_real(given.get("query_mask"), ops.shape(first)[:2]))
    return state, outputs


def add_mean_loss(layer: Any, losses: Tensor, mask: Tensor | None) -> None:
    """Adds one step's (batch,) `losses` to a loss that is averaged over all the unpadded steps."""
    in_loop = STEP_LOSSES.get()
    if in_loop is not None:
        in_loop.append(losses)
    else:
        layer.add_loss(
            ops.sum(losses) / ops.cast(count_real(mask, ops.shape(losses)), losses.dtype)
        )


def count_real(mask: Tensor | None, shape: tuple[Tensor, ...]) -> Tensor:
    """Counts the unpadded steps, averaged over replicas because Keras averages their losses."""
    count = math.prod(shape) if mask is None else ops.sum(ops.cast(mask, "int32"))
    count = mean_of_replicas(ops.cast(count, "float32"))
    return ops.where(count > 0, count, 1.0)


def by_step(x: Tensor | None, dtype: str, steps: Tensor) -> Tensor | None:
    """Reshapes a mask, or any tensor with a row per query, to (batch, steps, heads, 1, columns)."""
    if x is None:
        return None
    x = inputs.read_pairwise(x, dtype, (None, None, steps, None))
    batch, heads, _, keys = ops.shape(x)
    x = ops.broadcast_to(x, (batch, heads, steps, keys))
    return ops.expand_dims(ops.swapaxes(x, 1, 2), 3)
