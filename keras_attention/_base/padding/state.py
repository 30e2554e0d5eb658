"""What is known about the padding in a tensor of a functional model."""

from typing import Any, NamedTuple

import keras

from keras_attention._arguments.options import parameter_names
from keras_attention._backend.keras_graph import readers_of
from keras_attention._backend.keras_private import all_layers
from keras_attention._backend.tensors import Tensor
from keras_attention._base.own_arguments import is_ours


class Gap(NamedTuple):
    """Padding that may lie between real positions. Both fields are the names of operations."""

    made_by: str
    counted_by: str | None = None  # as distance, where no layer of ours has checked it since


class Padding(NamedTuple):
    """Where a tensor's padding mask is to be had.

    A model's `Input` has no mask as the model is built, but may get one when it runs, as inside
    another model. Such padding is not certain, and has only a carrier.
    """

    mask: Tensor | None  # which covers the tensor's leading axes
    carrier: Tensor | None = None  # an earlier tensor, which has this mask when the model runs
    is_carried: bool = False  # whether Keras itself brings the mask this far
    obstacle: str | None = None  # why the mask cannot keep the padding out of this tensor
    gap: Gap | None = None

    @classmethod
    def on(cls, carrier: Tensor, mask: Tensor | None = None) -> "Padding":
        return cls(mask, carrier, is_carried=True)

    @property
    def is_certain(self) -> bool:
        return self.mask is not None

    @property
    def axes(self) -> int:
        return 2 if self.mask is None else int(self.mask.ndim)

    @property
    def has_carrier(self) -> bool:
        return getattr(padding_of(self.carrier), "is_carried", False)


def padding_of(x: Any, reader: Any = None) -> Padding | None:
    """As the node `reader` gets x. Keras's attention erases the mask on x for all other readers."""
    padding: Padding | None = getattr(x, "found_padding", None)
    if padding and any(
        node is not reader and erases_masks(node.operation) for node in readers_of(x)
    ):
        return padding._replace(is_carried=False)
    return padding


def erases_masks(operation: Any) -> bool:
    parts = all_layers(operation) if isinstance(operation, keras.Layer) else []
    kind = keras.layers.MultiHeadAttention
    return any(isinstance(x, kind) or getattr(x, "keras_masks", False) for x in parts)


def mask_arguments(operation: Any) -> dict[str, str]:
    """For each input of `call` that has one, the name of its mask, by Keras's convention.

    A subclass of one of this package's layers takes the masks that its parent takes.
    """
    kinds: Any = type(operation).__mro__
    parent: Any = next(filter(is_ours, kinds), kinds[0])
    names = parameter_names(parent.call)
    found = {name: f"{name}_mask" for name in names if f"{name}_mask" in names}
    # A subclass may have renamed its one input.
    return {parameter_names(kinds[0].call)[0]: "mask"} | found if "mask" in names else found
