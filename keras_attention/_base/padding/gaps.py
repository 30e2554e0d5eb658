"""Joining padded sequences leaves a gap of padding, which some layers would count as distance.

Whether there is a gap depends on the batch. So the next layer of ours checks its mask as it runs.
"""

from typing import Any

import keras
from keras import ops

from keras_attention._arguments.inputs import read_mask
from keras_attention._backend.keras_private import all_layers
from keras_attention._backend.modes import require
from keras_attention._backend.tensors import Tensor
from keras_attention._base.padding.handing import finds_masks, is_a_window
from keras_attention._base.padding.positions import followed, is_from_keras
from keras_attention._base.padding.state import Gap, mask_arguments, padding_of

# The keyword by which a node of ours holds, for an input's name, the message that refuses a gap.
GAPS = "gap_refusals"
JOINING = ("Concatenate", "Pad", "Roll", "Tile", "ZeroPadding1D")
# With any of these attributes, a layer of ours computes with the distances between positions.
BY_DISTANCE = ("uses_positions", "position_bias", "sliding_window", "conv_size", "location_filters")


def counts_distance(operation: Any) -> bool:
    parts = all_layers(operation) if isinstance(operation, keras.Layer) else []
    options = (getattr(x, name, None) for x in parts for name in BY_DISTANCE)
    return any(map(is_a_window, parts)) or any(x is not None and x is not False for x in options)


def gap_after(node: Any, output: Tensor) -> Gap | None:
    operation = node.operation
    gaps = [x.gap for x in map(padding_of, followed(node)) if x and x.gap]
    gap = max(gaps, key=lambda x: x.counted_by is not None, default=None)
    if type(operation).__name__ in JOINING and is_from_keras(operation):
        is_along_time = getattr(operation, "axis", 1) in (1, 1 - output.ndim)
        return gap or (Gap(operation.name) if is_along_time else None)
    if gap and finds_masks(operation) and not hasattr(node, "is_a_copy"):
        return Gap(gap.made_by)  # it has checked for itself, and for the layers before it
    return gap._replace(counted_by=operation.name) if gap and counts_distance(operation) else gap


def gap_refusals(layer: Any, given: dict[str, Any]) -> dict[str, str]:
    """For a symbolic call. A caller who passes an input's mask or positions knows of its gap."""
    refusals, masks = {}, mask_arguments(layer)
    for name, mask_name in masks.items():
        padding = padding_of(given.get(name))
        if not (padding and padding.gap and padding.axes == 2) or given.get(mask_name) is not None:
            continue
        reader = getattr(layer, "cross_attention", layer) if name == "memory" else layer
        counts = counts_distance(reader) and given.get("positions") is None
        if counter := padding.gap.counted_by or (counts and layer.name):
            refusals[name] = (
                f"'{padding.gap.made_by}' has left padding between real positions, and '{counter}' "
                "counts that as distance, so the result would depend on the padding. Join the "
                "texts before you pad them, or pad the first on the left and the last on the "
                f"right. If the gap is meant, pass '{layer.name}' its mask as `{mask_name}`."
            )
    return refusals


def has_no_gap(mask: Tensor, refusal: str) -> Tensor:
    """For each row, whether its real positions are one run. Raises if not, where it can."""
    real = ops.cast(read_mask(mask), "int32")
    has_one_run = real[:, 0] + ops.sum(ops.maximum(real[:, 1:] - real[:, :-1], 0), axis=1) <= 1
    return require(ops.all(has_one_run), refusal, then=has_one_run)
