"""Follows padding through a functional model's graph, from where it begins to a layer's inputs."""

import warnings
from typing import Any

import keras
from keras import layers, ops, tree

from keras_attention._backend.keras_graph import copy_graph, nodes_before
from keras_attention._backend.keras_private import all_layers, is_a_graph
from keras_attention._backend.tensors import Tensor
from keras_attention._base.padding import handing
from keras_attention._base.padding.gaps import gap_after
from keras_attention._base.padding.handing import arguments_of, symbolic
from keras_attention._base.padding.positions import padding_after
from keras_attention._base.padding.probe import reaches_embedding
from keras_attention._base.padding.state import Padding, mask_arguments, padding_of
from keras_attention._base.padding.with_mask import WithMask


def found_masks(layer: Any, given: dict[str, Any], before: dict[str, Any]) -> tuple[Any, Any]:
    """For a symbolic call: the changes to its arguments, and its inputs' carriers with refusals.

    A carrier is preferred to a mask, since that adds no operation to the graph, and checkpoints go
    by the order of those. `before` has the carriers of a call that is being made again.
    """
    masks = mask_arguments(layer)
    unnamed = [x for x in masks if given.get(masks[x]) is None and symbolic(given.get(x))]
    is_left_to_us = all(given.get(name) is None for name in masks.values())
    search(symbolic([given[x] for x in (given if is_left_to_us else unnamed)]))
    found, carriers = {}, {}
    for name in unnamed:
        x, padding = given[name], padding_of(given[name])
        if padding is None or (padding.is_carried and not padding.obstacle):
            continue
        if padding.obstacle and any(given.get(other) is x for other in masks.keys() - unnamed):
            continue  # the caller has named a mask for this tensor, and so knows of the obstacle
        fits = x.ndim == padding.axes + 1
        obstacle = padding.obstacle or (
            not (fits or padding.is_certain) and "its axes have changed"
        )
        refusal = obstacle and (
            f"'{layer.name}' cannot keep padding out of its `{name}`, because {obstacle}. Pass the "
            f"mask that it should use as `{masks[name]}`, or pass `{masks[name]}=True` if nothing "
            "there is padding. In a `Sequential` model, put a `Masking` layer before it."
        )
        refusal = refusal or before.get(name, [None])[-1]
        has_heads = getattr(layer, "heads_in_inputs", False) and x.ndim == 4
        if padding.is_certain and refusal:
            raise ValueError(refusal)
        if not padding.is_certain or (padding.has_carrier and fits and not has_heads):
            carriers[name] = [padding.carrier, refusal]
        else:
            found[name] = fitted(padding.mask, x, has_heads)
    return handing.passing(layer, given, masks, found), carriers


def fitted(mask: Tensor, x: Tensor, has_heads: bool) -> Tensor:
    """The mask with an entry for each position of x, but not for each head."""
    if mask.ndim != x.ndim - 1:
        mask = ops.any(WithMask(clears=True)(ops.ones_like(x), mask) != 0, axis=-1)
    return ops.any(mask, axis=1) if has_heads else mask


def search(tensors: list[Tensor]) -> None:
    """Notes the padding on these tensors, and on all that they are computed from."""
    for node in nodes_before(tensors, stop=lambda x: hasattr(x, "found_padding")):
        if node.is_input:  # a sequence may get a mask, if this model is run inside another
            found = [Padding.on(x) if x.ndim == 3 else None for x in node.outputs]
        else:
            found = paddings_after(node)
        for x, padding in zip(node.outputs, found, strict=True):
            # A nested model's graph has been searched itself, and has shown any gap.
            if padding and not (node.is_input or is_a_graph(node.operation)):
                padding = padding._replace(gap=gap_after(node, x))
            x.found_padding = padding


def paddings_after(node: Any) -> list[Padding | None]:
    operation, has_masks = node.operation, handing.hand_masks(node)
    if isinstance(operation, WithMask):  # of a loaded model
        mask = node.input_tensors[1]
        return [Padding(mask) if operation.clears else Padding.on(node.outputs[0], mask)]
    paddings = handing.paddings_at(node)
    inner = through_model(node, paddings) if has_masks else None
    if inner is not None:
        return inner
    found = [padding_after(node, paddings, i, has_masks) for i in range(len(node.outputs))]
    if isinstance(operation, keras.Layer) and not any(x.is_certain for x in paddings.values()):
        return [x if x and x.is_certain else made_inside(node, i) or x for i, x in enumerate(found)]
    return found


def through_model(node: Any, paddings: dict[int, Padding]) -> list[Padding | None] | None:
    """For a nested model, which is searched as a copy of its graph that is laid on its inputs."""

    def as_received(x: Tensor) -> Tensor:
        padding = paddings.get(id(x))
        is_named = (
            padding and padding.is_certain and padding.carrier is None and not padding.obstacle
        )
        return handing.with_mask(x, paddings[id(x)].mask) if is_named else x

    def inputs() -> Any:
        return tree.map_structure(as_received, next(iter(arguments_of(node).values())))

    def outside(padding: Padding | None, output: Tensor) -> Padding | None:
        """The copy's tensors are not in the model, so none of them can be a carrier."""
        if padding is None or padding.is_carried:
            return padding and padding._replace(carrier=output)
        carrier = next((x.carrier for x in paddings.values() if x.mask is padding.mask), None)
        return (
            padding._replace(carrier=carrier) if padding.is_certain or carrier is not None else None
        )

    with warnings.catch_warnings(action="ignore"):  # Keras has given its warnings already
        copies = copy_graph(node.operation, inputs)
    if copies is None:
        return None
    search(copies)
    return [outside(padding_of(x), y) for x, y in zip(copies, node.outputs, strict=True)]


def made_inside(node: Any, index: int) -> Padding | None:
    """The padding of the output of a user's layer that makes a mask, and may lose it again."""
    layer, ids, output = node.operation, node.input_tensors[0], node.outputs[index]
    makers = [
        x for x in all_layers(layer) if getattr(x, "mask_zero", isinstance(x, layers.Masking))
    ]
    if not makers or output.ndim != 3:
        return None
    if len(node.input_tensors) == 1 and ids.ndim == 2 and ids.shape[1] == output.shape[1]:
        for embedding in (x for x in makers if isinstance(x, layers.Embedding)):
            if ids.dtype != "string" and reaches_embedding(layer, embedding, ids, index):
                # A `ReversibleEmbedding` sets its mask only when it runs.
                mask = ops.not_equal(ids, 0)
                return Padding.on(output, mask) if embedding is layer else Padding(mask)
    return Padding.on(output)
