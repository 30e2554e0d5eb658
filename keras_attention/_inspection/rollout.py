"""Attention through all the layers at once."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.tensors import to_floats
from keras_attention._inspection.maps import IN_PARTS
from keras_attention._inspection.statistics import SLACK, as_shares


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
            are skipped. Maps over a grid raise a `ValueError`. Maps of windowed attention cause a
            warning, because they do not show which positions each window covers.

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
    given = [to_floats(x) for x in (maps.values() if isinstance(maps, Mapping) else maps)]
    shapes, attention = [x.shape for x in given], [x for x in given if not pools_a_grid(x)]
    if any(x.ndim > 4 for x in attention):
        rule = (
            "be over sequences, not a grid. Where a layer attends over the whole grid, reshape its "
            "map to (batch, heads, positions, positions). A layer that attends over only some of "
            "the axes cannot be rolled out"
        )
        checks.refuse("maps", rule, shapes)
    square = [x for x in attention if x.ndim > 2 and x.shape[-1] == x.shape[-2]]
    layers = [x.mean(axis=1) if x.ndim == 4 else x for x in map(as_shares, square)]
    if len({x.shape for x in layers}) != 1:
        rule = "hold self-attention maps, all of one length: pick one stack with `layers=[...]`"
        checks.refuse("maps", rule, shapes)
    rows = len(square[0])
    if any(id(x) in IN_PARTS for x in square) or any(len(x) < rows for x in given if x.ndim > 1):
        warnings.warn(
            f"The batch axis of these maps has {rows} rows, which is more than the number of "
            "examples. That happens when a model attends in windows. `rollout` treats each window "
            "as an example, which is wrong if the windows shift or merge between layers. In that "
            "case, first assemble each layer's windows into one map of shape "
            "(batch, heads, positions, positions).",
            stacklevel=2,
        )
    result = identity = np.eye(layers[0].shape[-1], dtype=layers[0].dtype)
    for weights in layers:
        mixed = weights + identity
        result = mixed / mixed.sum(axis=-1, keepdims=True) @ result
    return np.asarray(result * np.any([x.any(axis=-1, keepdims=True) for x in layers], axis=0))


def pools_a_grid(weights: np.ndarray) -> bool:
    """Whether each example's weights sum to 1 as a whole, and not row by row, as in pooling."""
    if weights.ndim < 3 or np.any(weights < 0):
        return False
    rows, examples = weights.sum(axis=-1), weights.reshape(len(weights), -1).sum(axis=-1)
    # The slack is tight in float32, since rows that lose weight to a sink may total 1 by chance.
    slack = 1e-4 if weights.dtype == np.float32 else SLACK
    return is_0_or_1(examples, slack) and not is_0_or_1(rows, SLACK)


def is_0_or_1(sums: np.ndarray, slack: float) -> bool:
    return bool(np.all((sums == 0) | (np.abs(sums - 1) < slack)))
