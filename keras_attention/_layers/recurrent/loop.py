"""A loop over the steps of a decoder, through which seeds go in and losses come out."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import keras
from keras import ops, tree

from keras_attention._arguments import inputs
from keras_attention._backend.scan import scan
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._base.seeds import fixed_seed, next_seed
from keras_attention._core.dropout import fold_in
from keras_attention._hooks.patching import holding, intercepting

REAL_STEPS: ContextVar[Tensor | None] = ContextVar("real steps", default=None)  # of the whole loop


def recur(
    layer: Any,
    step: Callable[..., tuple[Nest, list[Tensor]]],
    state: Nest,
    sequences: dict[str, Tensor | None],
    output_specs: list[Any],
    generator: Any,
) -> tuple[Nest, list[Tensor]]:
    """`scan` for `step(state, query_offset=t, **one step of each sequence)`.

    A compiled loop can neither advance a seed `generator` nor let a loss out. So each step's seed
    is made from one draw, and the steps' losses are summed and added to `layer`'s.
    """
    given = {name: x for name, x in sequences.items() if x is not None}
    seed = None if generator is None else next_seed(generator)
    losses: list[Tensor] = []
    batch_and_steps = ops.shape(next(iter(given.values())))[:2]
    real_steps = count_real(given.get("query_mask"), batch_and_steps)

    def collect(add_loss: Any, owner: Any, loss: Nest) -> None:
        losses.extend(tree.flatten(loss))

    def one_step(t: Tensor, carry: Nest, slices: list[Tensor]) -> tuple[Nest, list[Tensor]]:
        (state, total), earlier = carry, len(losses)
        with fixed_seed(generator, None if seed is None else fold_in(seed, t)):
            state, outputs = step(state, query_offset=t, **dict(zip(given, slices, strict=True)))
        for loss in losses[earlier:]:
            total += ops.cast(ops.sum(loss), "float32")
        return (state, total), outputs

    with intercepting(keras.layers.Layer, "add_loss", collect), holding(REAL_STEPS, real_steps):
        start = (state, ops.zeros((), "float32"))
        (state, total), outputs = scan(one_step, start, list(given.values()), output_specs, layer)
    if losses:
        layer.add_loss(total)
    return state, outputs


def count_real(mask: Tensor | None, shape: tuple[Tensor, ...]) -> Tensor:
    count = math.prod(shape) if mask is None else ops.sum(ops.cast(mask, "int32"))
    return ops.maximum(ops.convert_to_tensor(count), 1)


def share_of_mean(losses: Tensor, mask: Tensor | None) -> Tensor:
    """What one step's (batch,) `losses` add to the mean over all real steps."""
    count = REAL_STEPS.get()
    count = count_real(mask, ops.shape(losses)) if count is None else count
    return ops.sum(losses) / ops.cast(count, losses.dtype)


def by_step(x: Tensor | None, dtype: str, steps: Tensor) -> Tensor | None:
    """A tensor with a row for each query, such as a mask, as (batch, steps, heads, 1, columns)."""
    if x is None:
        return None
    x = inputs.read_pairwise(x, dtype, (None, None, steps, None))
    batch, heads, _, keys = ops.shape(x)
    x = ops.broadcast_to(x, (batch, heads, steps, keys))
    return ops.expand_dims(ops.swapaxes(x, 1, 2), 3)
