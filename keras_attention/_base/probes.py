"""Tries a user's own code on small inputs when a layer is built, to refuse what would go wrong."""

from typing import Any

import numpy as np

from keras_attention._backend.devices import device_rounding
from keras_attention._backend.modes import on_tensorflow, tf
from keras_attention._backend.tensors import is_floating, wide_dtype
from keras_attention._core.scores import OwnScore


def check_score_can_be_tiled(layer: Any, query_width: int, key_width: int) -> None:
    """A tile shows `score` some of the examples, queries and keys, filled up with zeros."""
    if not on_tensorflow():
        return
    rng, dtype = np.random.default_rng(0), wide_dtype(layer.compute_dtype)
    with tf.init_scope():
        # Not the weights' own values: one that starts at zero would hide what it multiplies.
        weights = tuple(
            tf.constant(rng.uniform(0.1, 0.5, w.shape), w.dtype) if is_floating(w) else w + 0
            for w in layer.weights
        )
        score = OwnScore(weights, None, layer)
        query, key = (
            tf.constant(rng.normal(size=(2, 1, *shape)), dtype)
            for shape in ((5, query_width), (7, key_width))
        )
        whole, part = score(query, key)[1:, :, 2:, 3:], score(query[1:, :, 2:], key[1:, :, 3:])
        tolerance = max(device_rounding(), 1e-4 if layer.compute_dtype == dtype else 5e-2)
        if not np.abs(whole - part).max() <= tolerance * np.abs(whole).max():
            refuse_tiles(layer, "depends on other queries, keys or examples, or on their places")
        zeros = [tf.zeros_like(query), tf.zeros_like(key)]
        with tf.GradientTape() as tape:
            tape.watch(zeros)
            scores = score(*zeros)
        gradients = tape.gradient(scores, zeros, unconnected_gradients="zero")
        if not all(np.isfinite(x).all() for x in (scores, *gradients)):
            refuse_tiles(layer, "or its gradient is not finite for vectors of zeros")


def refuse_tiles(layer: Any, reason: str) -> None:
    raise ValueError(
        f"{type(layer).__name__}.score {reason}, so it cannot be computed a tile at a time. Use "
        '`implementation="plain"`.'
    )
