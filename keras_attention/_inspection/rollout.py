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
    """How much each last position draws on each input position (Abnar and Zuidema, 2020).

        rollout = Aₙ ⋯ A₂ A₁, where Aᵢ = ½ (the mean of layer i's heads) + ½ I

    I stands for the residual connection. A padded query, which has no weights, gets zeros. Each
    row of Aᵢ is scaled to sum to 1, so weight that went to a sink leaves more to the residual. Of
    `LinearAttention`, whose weights may be negative, each head gives its rows' shares of |A|.

    Args:
        maps: The self-attention maps of one stack, in order, as `attention_maps` gives them. Of a
            translator, pick the encoder's with `layers=`. Pooling's maps, and others that are not
            square, are passed over. Maps over a grid are refused, and maps of windows get a
            warning, since neither says which positions it joins.

    Returns:
        (batch, length, length), whose rows sum to 1.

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
            "map to (batch, heads, positions, positions). Maps along some axes cannot be rolled out"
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
            f"These maps have {rows} rows, which is more than there are examples, as "
            "when a model attends in windows. `rollout` takes each row for an example, which is "
            "wrong if the windows shift or merge between layers. Then lay each layer's windows "
            "into one (batch, heads, positions, positions) map first.",
            stacklevel=2,
        )
    result = identity = np.eye(layers[0].shape[-1], dtype=layers[0].dtype)
    for weights in layers:
        mixed = weights + identity
        result = mixed / mixed.sum(axis=-1, keepdims=True) @ result
    return np.asarray(result * np.any([x.any(axis=-1, keepdims=True) for x in layers], axis=0))


def pools_a_grid(weights: np.ndarray) -> bool:
    """Whether an example's weights sum to 1 as a whole, and not row by row. It may be square."""
    if weights.ndim < 3 or np.any(weights < 0):
        return False
    rows, examples = weights.sum(axis=-1), weights.reshape(len(weights), -1).sum(axis=-1)
    # Pooling's weights are float32. The rows that a sink leaves may come near 1 together by chance.
    slack = 1e-4 if weights.dtype == np.float32 else SLACK
    return is_0_or_1(examples, slack) and not is_0_or_1(rows, SLACK)


def is_0_or_1(sums: np.ndarray, slack: float) -> bool:
    return bool(np.all((sums == 0) | (np.abs(sums - 1) < slack)))
