"""What `AttentionRNN` needs to know about Keras's RNN cells."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops, tree

from keras_attention._backend.modes import in_nnx_mode, is_abstract
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._base.seeds import check_first_draw


def members(cell: Any) -> list[Any]:
    """The cells of a stack from bottom to top, or a single cell alone."""
    if isinstance(cell, keras.layers.StackedRNNCells):
        return [member for inner in cell.cells for member in members(inner)]
    return [cell]


def top_state_size(cell: Any) -> int:
    return int(tree.flatten(members(cell)[-1].state_size)[0])


def output_size(cell: Any) -> int:
    return getattr(cell, "output_size", None) or top_state_size(cell)


def widths(cell: Any) -> list[Nest]:
    """The widths of the cell's states, nested as the states are."""
    if isinstance(cell, keras.layers.StackedRNNCells):
        return [widths(inner) for inner in cell.cells]
    return list(tree.flatten(cell.state_size))


def top_state(cell: Any, states: Nest) -> Tensor:
    """The top cell's first state, h."""
    return tree.flatten(states)[-len(tree.flatten(members(cell)[-1].state_size))]


def initial_states(cell: Any, batch_size: Tensor) -> list[Nest]:
    """Zeros, or the cell's own choice, laid out as in `keras.layers.RNN`."""
    if hasattr(cell, "get_initial_state"):
        states = cell.get_initial_state(batch_size=batch_size)
        return list(states) if tree.is_nested(states) else [states]
    return [ops.zeros((batch_size, n), cell.compute_dtype) for n in tree.flatten(cell.state_size)]


def advance(cell: Any, x: Tensor, states: list[Nest], training: bool | None) -> tuple[Tensor, Nest]:
    # Keras drops `training` for a cell that does not take it.
    output, new_states = cell(x, states, training=bool(training))
    return output, tree.pack_sequence_as(states, tree.flatten(new_states))


@contextlib.contextmanager
def fresh_dropout_masks(cell: Any, training: bool | None, x: Tensor) -> Iterator[None]:
    """Resets the dropout masks that the cells cache, before and after the `with` block."""
    cached = members(cell)
    rates = (getattr(c, name, 0) for c in cached for name in ("dropout", "recurrent_dropout"))
    if drops := training and any(rates):
        check_first_draw()
    if in_nnx_mode() and is_abstract(x):
        if drops:
            raise ValueError(
                "In Keras's NNX mode a cell cannot keep its dropout mask while JAX traces it. Give "
                "the cell no `dropout` or `recurrent_dropout`, or turn NNX off."
            )
        cached = []

    def reset() -> None:
        for member in cached:
            for method in ("reset_dropout_mask", "reset_recurrent_dropout_mask"):
                if hasattr(member, method):
                    getattr(member, method)()

    reset()
    try:
        yield
    finally:
        reset()
