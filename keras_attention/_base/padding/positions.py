"""What one node of a graph does to the positions of a sequence, and so to its padding mask."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops, tree

from keras_attention._backend.keras_private import get_keras_mask
from keras_attention._backend.tensors import Tensor
from keras_attention._base.padding.handing import (
    arguments_of,
    finds_masks,
    is_a_window,
    stale_masks,
    symbolic,
)
from keras_attention._base.padding.probe import changed_by_padding, probe_mask
from keras_attention._base.padding.state import Padding
from keras_attention._base.padding.with_mask import WithMask

RECURRENT = (layers.RNN, layers.Bidirectional, layers.TimeDistributed)
# Keras's layers and operations that only move vectors, by their class names.
MOVING = """Concatenate Cropping1D ExpandDims Flip GetItem Moveaxis Pad Permute Repeat Reshape Roll
Slice Split Squeeze Stack Swapaxes Take Tile Transpose UpSampling1D ZeroPadding1D""".split()  # noqa: SIM905


class Obstacle(Exception):
    """Says what a node does, after which no mask can keep the padding out."""


def is_from_keras(thing: Any) -> bool:
    return str(thing.__module__).startswith("keras.")


def padding_after(
    node: Any, paddings: dict[int, Padding], index: int, has_masks: bool
) -> Padding | None:
    """Of one output. `has_masks` says whether the node has got the masks that it takes."""
    own = get_keras_mask(node.outputs[index])
    sources = [x for x in followed(node) if id(x) in paddings]
    sources = [x for x in sources if paddings[id(x)].is_certain] or sources
    sources.sort(key=lambda x: not paddings[id(x)].has_carrier)
    if own is not None and (not sources or isinstance(node.operation, layers.Masking)):
        return Padding.on(node.outputs[index], own)
    if not sources:
        return None
    obstacle = next(filter(None, (paddings[id(x)].obstacle for x in sources)), None)
    try:
        if not obstacle:
            return Passage(node, paddings, sources, index, has_masks).result()
    except Obstacle as reason:
        obstacle = f"'{node.operation.name}' {reason}"
        if not has_masks:
            obstacle += ", and cannot be given the mask now, as it is part of a finished model"
    return paddings[id(sources[0])]._replace(is_carried=False, obstacle=obstacle)


def followed(node: Any) -> list[Tensor]:
    """The inputs whose positions the outputs have. A layer's outputs follow its first input."""
    operation = node.operation
    if not isinstance(operation, keras.Layer) or ".merging." in type(operation).__module__:
        return list(node.input_tensors)
    return symbolic([*arguments_of(node).values()])[:1]


class Passage:
    """The way of a padded input, `x`, through a node to one of its outputs."""

    def __init__(
        self,
        node: Any,
        paddings: dict[int, Padding],
        sources: list[Tensor],
        index: int,
        has_masks: bool,
    ) -> None:
        self.node, self.paddings, self.index, self.has_masks = node, paddings, index, has_masks
        self.operation, self.x, self.output = node.operation, sources[0], node.outputs[index]
        self.padding = paddings[id(self.x)]
        self.supports_masking = getattr(self.operation, "supports_masking", False)
        self.gets_all = all(paddings[id(x)].is_carried for x in sources)
        # Keras hands on the masks that are on the inputs. This package's layers also hand on one
        # that they have got by name, or have found.
        self.is_ours = finds_masks(self.operation)
        hands_on = self.gets_all and (self.is_ours or all(map(self.has_its_mask, sources)))
        # Keras's mask on the output, unless that was computed without one of the inputs' masks.
        has_all = len(sources) == 1 or all(get_keras_mask(x) is not None for x in sources)
        self.keras_mask = get_keras_mask(self.output) if hands_on and has_all else None
        self.axes = self.padding.axes
        # One position, as `x[:, :1]` picks, is no sequence any more.
        self.is_sequence = self.output.ndim > 2 and (
            self.output.shape[1] != 1 or self.x.shape[1] == 1
        )

    def has_its_mask(self, x: Tensor) -> bool:
        """Whether the mask is on the tensor, and is not passed beside it."""
        padding = self.paddings.get(id(x))
        return bool(padding and padding.is_carried and padding.carrier is not None)

    def result(self) -> Padding | None:
        operation, padding = self.operation, self.padding
        if not self.has_masks and stale_masks(self.node):
            raise Obstacle("has got a mask of other positions from Keras")
        if getattr(operation, "go_backwards", False) and self.is_sequence:
            if not (padding.is_certain and self.has_masks):
                raise Obstacle("reverses the positions")
            return Padding(ops.flip(padding.mask, axis=1))
        rule = type(operation).compute_mask if self.supports_masking else None
        has_own_rule = rule is not None and not rule.__module__.startswith("keras")
        if has_own_rule or isinstance(operation, layers.Concatenate):
            if padding.is_certain and self.keras_mask is not None:
                return Padding.on(self.output, self.keras_mask)
            if not padding.is_certain and self.gets_all:
                return Padding.on(self.output) if self.is_sequence else None
        if has_own_rule and padding.is_certain and len(self.node.outputs) == 1:
            mask = operation.compute_mask(self.x, padding.mask)
            return None if mask is None else Padding(mask)
        return self.in_place() if self.is_trusted() else self.as_probed()

    def is_trusted(self) -> bool:
        """Whether it is known to keep padding out of the real positions."""
        operation = self.operation
        is_own = isinstance(operation, keras.Layer) and not is_from_keras(operation)
        # Keras's normalizations support masking, but mix whichever axes they are given.
        declares = self.supports_masking and (is_own or not hasattr(operation, "axis"))
        if self.has_masks and (
            declares or isinstance(operation, RECURRENT) or is_a_window(operation)
        ):
            return True
        if self.padding.is_certain:
            return False
        # For a mask that may never come, nothing is run that could take long.
        window = tree.flatten([getattr(operation, name, 1) for name in ("kernel_size", "strides")])
        if not self.has_masks or (not is_own and any(size != 1 for size in window)):
            raise Obstacle("mixes padding into other positions")
        return is_own or bool(getattr(operation, "weights", ()))

    def in_place(self) -> Padding | None:
        if not self.is_sequence:
            return None
        if self.output.shape[1 : self.axes] != self.x.shape[1 : self.axes]:
            raise Obstacle("changes the number of positions")
        if self.keras_mask is not None and self.padding.is_certain:
            return Padding.on(self.output, self.keras_mask)
        by_us = self.is_ours and self.gets_all and self.output.ndim == self.axes + 1
        if by_us or (self.supports_masking and all(map(self.has_its_mask, followed(self.node)))):
            return Padding.on(self.output, self.padding.mask)
        return self.padding._replace(is_carried=False)

    def as_probed(self) -> Padding | None:
        try:
            changed = changed_by_padding(self.node, self.paddings)[self.index]
        except Exception as error:  # a user's layer may raise anything
            cause = str(error).split("Arguments received")[0].strip()
            raise Obstacle(f"failed in a test of what it does with padding ({cause})") from error
        is_real = probe_mask(self.x.shape[: self.axes])
        has_same_places = self.is_sequence and changed.shape[: self.axes] == is_real.shape
        leaks = changed[is_real].any() if has_same_places else changed.any()
        if type(self.operation).__name__ in MOVING and is_from_keras(self.operation):
            if not self.is_sequence or (has_same_places and not leaks and changed[~is_real].all()):
                return self.in_place()
            # A vector that is made of several positions may be partly padding.
            if not self.padding.is_certain or np.any(changed.any(-1) != changed.all(-1)):
                raise Obstacle("rearranges the positions")
            return Padding(moved_mask(self.node, self.paddings, self.index))
        if leaks:
            raise Obstacle("mixes padding into other positions")
        if self.is_sequence and not has_same_places:
            if self.x.shape[1] is None and self.output.shape[1]:
                return None  # its length is its own, as a learned array's is
            raise Obstacle("changes the number of positions")
        return self.in_place()


def moved_mask(node: Any, paddings: dict[int, Padding], index: int) -> Tensor:
    """Sends marks of the padding through the same operation. A position that it adds is real."""

    def marks(x: Tensor) -> Tensor:
        if id(x) in paddings and paddings[id(x)].is_certain:
            return 1 - WithMask(clears=True)(ops.ones_like(x), paddings[id(x)].mask)
        return ops.zeros_like(x) if "float" in x.dtype else x

    args, kwargs = node.arguments.fill_in({id(x): marks(x) for x in node.input_tensors})
    return ops.any(tree.flatten(node.operation(*args, **kwargs))[index] != 1, axis=-1)
