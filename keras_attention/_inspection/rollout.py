"""Attention through all the layers at once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_attention._core import checks
from keras_attention._core.tensors import to_floats


def rollout(maps: Mapping[str, Any] | Sequence[Any]) -> np.ndarray:
    """How much each last position draws on each input position (Abnar and Zuidema, 2020).

        rollout = Aₙ ⋯ A₂ A₁, where Aᵢ = ½ (the mean of layer i's heads) + ½ I

    I stands for the residual connection. A padded query, which has no weights, gets zeros.

    Args:
        maps: The self-attention maps of one stack, in order, as `attention_maps` gives them. Maps
            that are not square, such as pooling's, are passed over. Of a translator, pick the
            encoder's with `layers=`.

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
    square = [x for x in given if x.ndim in (3, 4) and x.shape[-1] == x.shape[-2]]
    layers = [x.mean(axis=1) if x.ndim == 4 else x for x in square]
    if len({x.shape for x in layers}) != 1:
        rule = "hold self-attention maps, all of one length: pick one stack with `layers=[...]`"
        checks.refuse("maps", rule, [x.shape for x in given])
    result = identity = np.eye(layers[0].shape[-1], dtype=layers[0].dtype)
    for weights in layers:
        mixed = weights + identity
        result = mixed / mixed.sum(axis=-1, keepdims=True) @ result
    return np.asarray(result * np.any([x.any(axis=-1, keepdims=True) for x in layers], axis=0))
