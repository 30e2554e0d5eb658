"""Hands a lost mask to the layers on its way, such as the second of two recurrent layers.

Keeping padding out of an attention layer is of no use if an earlier layer has mixed it in.
"""

from typing import Any

import keras
from keras import layers, tree

from keras_attention._arguments.options import by_name, parameter_names, with_changes
from keras_attention._backend.keras_graph import (
    is_finished,
    is_same_expression,
    node_of,
    set_arguments,
)
from keras_attention._backend.keras_private import all_layers, get_keras_mask
from keras_attention._backend.tensors import Tensor
from keras_attention._base.padding.state import Padding, mask_arguments, padding_of
from keras_attention._base.padding.with_mask import WithMask

CONVOLUTIONS = (layers.Conv1D, layers.DepthwiseConv1D, layers.SeparableConv1D)
# The keyword by which a node of ours holds, for each input, a carrier and any refusal.
CARRIERS = "mask_carriers"
HUB_MASKS = ("padding_mask", "decoder_padding_mask")  # keras-hub's names, for a first input


def arguments_of(node: Any) -> dict[str, Any]:
    return by_name(type(node.operation).call, node.arguments.args, node.arguments.kwargs)


def symbolic(nest: Any) -> list[Tensor]:
    return [x for x in tree.flatten(nest) if isinstance(x, keras.KerasTensor)]


def finds_masks(operation: Any) -> bool:
    return bool(getattr(operation, "find_masks", False))


def carries_another_mask(inputs: Any, masks: Any) -> bool:
    """Whether Keras's mask on any of the inputs differs from that input's entry of `masks`."""
    pairs = zip(map(get_keras_mask, tree.flatten(inputs)), tree.flatten(masks), strict=False)
    return any(own is not None and not is_same_expression(own, mask) for own, mask in pairs)


def stale_masks(node: Any) -> set[str]:
    """The names of the node's mask arguments that Keras has filled in with a wrong mask.

    Older versions of Keras note such a mask in the node, where it looks like the caller's choice.
    """
    if finds_masks(node.operation):  # which chooses its masks before Keras fills in any
        return set()

    def is_stale(x: Tensor, mask: Tensor | None) -> bool:
        padding = padding_of(x)
        if not padding or mask is None or not is_same_expression(mask, get_keras_mask(x)):
            return False
        return bool(padding.obstacle) or not is_same_expression(mask, padding.mask)

    given = arguments_of(node)
    return {
        mask_name
        for name, mask_name in mask_arguments(node.operation).items()
        if any(map(is_stale, tree.flatten(given.get(name)), tree.flatten(given.get(mask_name))))
    }


def without_stale_masks(node: Any) -> dict[str, Any]:
    stale = stale_masks(node)
    return {name: x for name, x in arguments_of(node).items() if name not in stale}


def paddings_at(node: Any) -> dict[int, Padding]:
    """The padding of the node's inputs, by their ids. A mask that is passed by name counts most."""
    given = without_stale_masks(node)
    found = {id(x): padding_of(x, node) for x in node.input_tensors}
    for name, (_, refusal) in given.get(CARRIERS, {}).items():
        padding = None if refusal else padding_of(given[name])
        found[id(given[name])] = padding and padding._replace(is_carried=True)
    first = next(iter(given))
    pairs = [*mask_arguments(node.operation).items(), *((first, name) for name in HUB_MASKS)]
    for name, mask_name in pairs:
        if name != first and given.get(name) is given[first]:
            continue  # a mask of the keys alone says nothing about the queries
        for x, mask in zip(*(tree.flatten(given.get(n)) for n in (name, mask_name)), strict=False):
            if mask is True:
                found[id(x)] = None
            elif len(symbolic([x, mask])) == 2 and mask.ndim == x.ndim - 1:
                found[id(x)] = Padding(mask, is_carried=True)
    return {key: padding for key, padding in found.items() if padding}


def is_a_window(operation: Any) -> bool:
    """Whether it convolves neighbouring positions, and leaves each in its place."""
    return (
        isinstance(operation, CONVOLUTIONS)
        and operation.kernel_size != (1,)
        and operation.strides == (1,)
        and operation.padding in ("same", "causal")
        and operation.data_format == "channels_last"
    )


def hand_masks(node: Any) -> bool:
    """Changes the node's arguments, so that it can keep padding out. Returns whether it then can.

    A finished model has the function that it was trained with, so its nodes stay as they are. Nor
    is a graph changed for a mask that may never come: checkpoints go by the order of its nodes.
    """
    operation = node.operation
    if not isinstance(operation, keras.Layer):
        return True
    given = without_stale_masks(node)
    paddings = {key: x for key, x in paddings_at(node).items() if not x.obstacle}
    masks, first = mask_arguments(operation), next(iter(given))
    if is_a_window(operation):
        is_clear = getattr(node_of(given[first]).operation, "clears", False)
        masks = {} if is_clear else {first: ""}
    elif not masks and any(mask_arguments(x) for x in all_layers(operation)):
        masks = {first: ""}  # its sublayers take the mask from the tensor

    # Keras fills `mask` only for a call with one input. A convolution ignores a mask.
    has_several = sum(bool(symbolic(x)) for name, x in given.items() if name != CARRIERS) > 1
    lacking = {}
    for name, mask_name in masks.items():
        own = [paddings[id(x)] for x in symbolic(given.get(name)) if id(x) in paddings]
        is_unfilled = is_a_window(operation) or (mask_name == "mask" and has_several)
        is_named = any(x is not None for x in tree.flatten(given.get(mask_name)))
        if not is_named and any(is_unfilled or not x.is_carried for x in own):
            if not all(x.is_certain for x in own):
                return False
            lacking[name] = tree.map_structure(
                lambda x: getattr(paddings.get(id(x)), "mask", None), given[name]
            )
    if not lacking:
        return True
    if is_finished(node):
        return False
    changes, arguments = passing(operation, given, masks, lacking), node.arguments
    set_arguments(
        node, *with_changes(type(operation).call, arguments.args, arguments.kwargs, changes)
    )
    return True


def passing(
    layer: Any, given: dict[str, Any], masks: dict[str, str], found: dict[str, Any]
) -> dict[str, Any]:
    """The arguments that pass the `found` masks: by name if `call` takes that, or on the inputs."""
    copies: dict[tuple[int, int], Tensor] = {}  # so that self-attention keeps its one input

    def carrying(x: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None and (id(x), id(mask)) not in copies:
            # A convolution then reads zeros in the padding, as it does beyond a text's ends.
            copies[id(x), id(mask)] = with_mask(x, mask, clears=is_a_window(layer))
        return copies.get((id(x), id(mask)), x)

    changes = {}
    for name, mask in found.items():
        takes_it = masks[name] in parameter_names(type(layer).call)
        if takes_it:
            changes[masks[name]] = mask
        # Keras's attention reads the mask on its query, even if it has got another by name.
        if not takes_it or (not finds_masks(layer) and carries_another_mask(given[name], mask)):
            changes[name] = tree.map_structure(carrying, given[name], mask)
    return changes


def with_mask(x: Tensor, mask: Tensor, clears: bool = False) -> Tensor:
    copy = WithMask(clears)(x, mask)
    if isinstance(copy, keras.KerasTensor):
        padding = Padding(mask) if clears else Padding.on(copy, mask)
        copy.found_padding = padding._replace(gap=getattr(padding_of(x), "gap", None))
    return copy
