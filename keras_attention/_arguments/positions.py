"""The `positions` argument, which the projections receive in place of 0, 1, 2 and so on."""

from typing import Any

from keras import ops

from keras_attention._arguments import checks
from keras_attention._arguments.inputs import fits_batch, in_int32, read_integers
from keras_attention._backend.tensors import Shape, Tensor, static_shape
from keras_attention._core.positions import LAST_POSITION, positions

NAME = "positions"


def with_axes(given: Any, one_step: bool) -> Tensor:
    """Returns the positions as (batch, length, axes). One step's may lack the length axis."""
    x = read_integers(NAME, given)
    if one_step and len(x.shape) in (1, 2):
        x = ops.expand_dims(x, 1)
    return ops.expand_dims(x, 2) if len(x.shape) == 2 else x


def check_positions(given: Any, of: Shape, are_used: bool) -> None:
    """Checks the positions against `of`, the shape of the input that they belong to."""
    if not are_used:
        raise ValueError(
            "`positions` would have no effect, because this layer has no rotary positions. "
            "Create the layer with `rotary=...`, or in a subclass pass `uses_positions=True`. "
            "To shift masks, windows and position biases, use `query_offset`."
        )
    one_step = len(of) == 2
    shape, length = tuple(with_axes(given, one_step).shape), 1 if one_step else of[1]
    if not fits_batch(shape, of[0], length, None) or shape[2] is None:
        rule = (
            f"have shape (batch, length) or (batch, length, axes), starting {(of[0], length)}. A "
            "call's queries and keys both use them. For cross-attention, pass the keys' positions "
            "to `prepare` and the queries' to `attend`"
        )
        checks.refuse_shape(NAME, rule, getattr(given, "shape", shape))


def read_positions(given: Any, offset: Tensor | None, of: Any, length: Tensor) -> Tensor:
    """The positions of the input `of`: int32, of shape (batch or 1, 1, length, axes).

    Unless they are `given`, they count from `offset`.
    """
    if given is None:
        return positions(length, offset)
    one_step = len(static_shape(of)) == 2
    x = in_int32(with_axes(given, one_step), f"`{NAME}` must be within ±{LAST_POSITION:,}.")
    # The reshape fails on a wrong length at run time. Otherwise a length of 1 would broadcast.
    return ops.reshape(x, (ops.shape(x)[0], 1, length, x.shape[2]))
