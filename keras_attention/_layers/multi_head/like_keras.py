"""Turns a call on a grid, or with `keras_masks=True`, into an ordinary call on sequences.

`given` holds the call's arguments by name.
"""

from collections.abc import Callable
from typing import Any

from keras_attention._arguments import axes, inputs
from keras_attention._backend.tensors import Shape, static_shape
from keras_attention._base.projection import EXAMPLES
from keras_attention._hooks.patching import holding
from keras_attention._layers.multi_head import keras_masks


def as_sequences(layer: Any, query: Shape, value: Shape, key: Shape | None) -> list[Shape]:
    shapes = [tuple(shape) for shape in (query, value, value if key is None else key)]
    if layer.keras_masks:  # a batch of 1 fits any other
        shapes = [(None, *x[1:]) if x[:1] == (1,) else x for x in shapes]
    axes.check_grids(layer.attention_axes, *shapes)
    return [axes.as_sequence(shape) for shape in shapes]


def check(layer: Any, given: dict[str, Any]) -> None:
    """Checks the inputs and the padding masks. The base class checks the rest afterwards."""
    names, positions = ("query", "value", "key"), given.get("positions")
    shapes = [static_shape(given["value" if given.get(x) is None else x]) for x in names]
    inputs.read_widths(*as_sequences(layer, *shapes))
    for name, shape, width in zip(names, shapes, layer.input_widths, strict=True):
        inputs.check_width(name, shape, width)
        if not layer.keras_masks:
            inputs.check_padding_mask(f"{name}_mask", given.get(f"{name}_mask"), shape)
    sections = layer.rotary and layer.rotary.sections
    if axes.is_grid(shapes[0]) and (sections or positions is not None):
        axes.check_grid_positions(layer.attention_axes, sections, positions, *shapes[:2])


def call(layer: Any, given: dict[str, Any], on_sequences: Callable[..., Any]) -> Any:
    check(layer, given)
    if layer.keras_masks:
        given = keras_masks.read(layer, given)
    if not axes.is_grid(given["query"].shape):
        return keras_masks.attend(layer, given, on_sequences)
    folding = axes.Folding(layer.attention_axes, layer.num_heads, given["query"], given["value"])
    given = folding.fold(given)
    if layer.rotary and layer.rotary.sections and given.get("positions") is None:
        given["positions"] = folding.coordinates()
    with holding(EXAMPLES, folding.shape[0]):
        return folding.unfold(on_sequences(**given))
