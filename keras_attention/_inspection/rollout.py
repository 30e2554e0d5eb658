"""Attention through all the layers at once."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.tensors import to_floats
from keras_attention._inspection.lineage import MAP_INFO, MapInfo
from keras_attention._inspection.statistics import as_shares


def rollout(maps: Mapping[str, Any] | Sequence[Any]) -> np.ndarray:
    """Estimates how much each input position contributes to each output of a stack of layers.

        rollout = Aₙ ⋯ A₂ A₁, where Aᵢ = ½ (the mean of layer i's heads) + ½ I

    This is attention rollout (Abnar and Zuidema, 2020). The identity matrix I stands for the
    residual connection.

    Each row of Aᵢ is rescaled to sum to 1. So if a layer has attention sinks, its residual
    connection counts for more than ½. The weights of `LinearAttention` may be negative, so their
    absolute values are used, normalized to sum to 1 in each row.

    Args:
        maps: The self-attention maps of one stack of layers, from first to last: a dict from
            `attention_maps`, or a list. For an encoder-decoder model, select one stack with the
            `layers` argument of `attention_maps`. Pooling maps and other maps that are not square
            are skipped. A `ValueError` is raised for maps over a grid, and if `attention_maps` saw
            that the maps are of windows, of different sequences or of parallel branches.

    Returns:
        A NumPy array of shape (batch, length, length). Row i gives each input position's share in
            output position i, and sums to 1. The row of a padded query, which has no attention
            weights, is all zeros.

    Examples:
        >>> swap = [[[0.0, 1.0], [1.0, 0.0]]]
        >>> ka.inspection.rollout([swap, swap]).tolist()
        [[[0.5, 0.5], [0.5, 0.5]]]
    """
    if not isinstance(maps, Mapping | list | tuple):
        checks.refuse("maps", "be a dict or a list, with each layer's weights", type(maps))
    given = [
        (MAP_INFO.get(x), to_floats(x))
        for x in (maps.values() if isinstance(maps, Mapping) else maps)
    ]
    shapes = [x.shape for _, x in given]
    given = [(info, x) for info, x in given if x.ndim > 2 and (not info or info.has_queries)]
    if any(x.ndim > 4 for _, x in given):
        rule = (
            "be over sequences, not a grid. Where a layer attends over the whole grid, reshape its "
            "map to (batch, heads, positions, positions). A layer that attends over only some of "
            "the axes cannot be rolled out"
        )
        checks.refuse("maps", rule, shapes)
    square = [(info, x) for info, x in given if x.shape[-1] == x.shape[-2]]
    check_one_stack([info for info, _ in square if info])
    layers = [as_shares(x).mean(axis=1) if x.ndim == 4 else as_shares(x) for _, x in square]
    if len({x.shape for x in layers}) != 1 or len({x[:1] for x in shapes}) != 1:
        rule = (
            "hold self-attention maps, all of one length and one batch size: pick one stack with "
            "`layers=[...]`"
        )
        checks.refuse("maps", rule, shapes)
    result = identity = np.eye(layers[0].shape[-1], dtype=layers[0].dtype)
    for weights in layers:
        mixed = weights + identity
        result = mixed / mixed.sum(axis=-1, keepdims=True) @ result
    return np.asarray(result * np.any([x.any(axis=-1, keepdims=True) for x in layers], axis=0))


def check_one_stack(infos: list[MapInfo]) -> None:
    if folded := [x.name for x in infos if x.is_folded]:
        raise ValueError(
            f"The batch axis of {folded} holds more than the examples, as when a model attends in "
            "windows, and the maps do not show which positions a window covers. First assemble "
            "each layer's windows into one map of shape (batch, heads, positions, positions)."
        )
    faults = [f"'{x.name}' is cross-attention" for x in infos if x.queries != x.keys]
    for below, above in itertools.pairwise(infos):
        # Queries that hold none of the inputs could not be followed, so nothing is known of them.
        is_above = below.name in above.follows and above.queries & below.queries
        if above.queries and not (is_above and above.sentences == below.sentences):
            faults.append(f"'{above.name}' does not continue the sequence of '{below.name}'")
    if faults:
        raise ValueError(
            f"`rollout` needs self-attention layers that are stacked on one sequence: {faults[0]}. "
            "Pick one stack, with the `layers` argument of `attention_maps`. Copies of the maps "
            "are multiplied without this check."
        )
