"""How spread out attention is, and a callback that follows it through training."""

import math
from typing import Any

import keras
import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.tensors import to_floats
from keras_attention._inspection.listening import Choice
from keras_attention._inspection.maps import MAX_BYTES, attention_maps

SLACK = 0.02  # in a sum of weights, which allows for bfloat16


def entropy(weights: Any) -> np.ndarray:
    """-Σ w log w over the last axis, in nats: 0 for one key, and log n for n keys alike.

    A padded query, whose weights are all 0, gets 0.

    Examples:
        >>> ka.inspection.entropy([[0.5, 0.5, 0.0], [0.0, 1.0, 0.0]]).round(3).tolist()
        [0.693, 0.0]
    """
    weights = to_floats(weights)
    if weights.ndim == 0:
        checks.refuse_shape("weights", "have a last axis of keys", weights.shape)
    if np.any(weights < 0):
        checks.refuse("weights", "be a softmax's shares, and so not negative", float(weights.min()))
    return np.asarray(0 - np.sum(weights * np.log(np.where(weights > 0, weights, 1)), axis=-1))


def as_shares(weights: np.ndarray) -> np.ndarray:
    """Each row's shares of |weights|, if they are no softmax's, as those of linear attention.

    Rows that only sum to less than 1 stay as they are, since the rest went to a sink.
    """
    totals = np.abs(weights).sum(axis=-1, keepdims=True)
    if np.all(weights >= 0) and np.all(totals < 1 + SLACK):
        return weights
    return np.asarray(np.abs(weights) / np.where(totals > 0, totals, 1))


class AttentionMonitor(keras.callbacks.Callback):
    """After each epoch, adds `KEY/entropy` and `KEY/max_weight` to the logs, for each map's key.

    Both are means over heads and over the queries that read anything, so padding is left out.
    Of `LinearAttention`, whose weights may be negative, they take each row's shares of |A|.
    Callbacks run in order: list this one before `CSVLogger`, `TensorBoard` and any other reader.

    Args:
        inputs: One batch, as the model takes it.
        layers: As in `attention_maps`.
        max_bytes: As in `attention_maps`.

    Examples:
        >>> model = keras.Sequential([keras.Input((None, 8)), ka.AttentionPooling(name="pool")])
        >>> model.compile("adam", "mse")
        >>> x = np.ones((2, 4, 8))
        >>> monitor = ka.inspection.AttentionMonitor(x)
        >>> model.fit(x, x[:, 0], callbacks=[monitor], verbose=0).history["pool/max_weight"]
        [0.25]
    """

    def __init__(self, inputs: Any, *, layers: Choice = None, max_bytes: int = MAX_BYTES) -> None:
        super().__init__()
        self.inputs, self.layers, self.max_bytes = inputs, layers, max_bytes

    def on_train_begin(self, logs: Any = None) -> None:
        if self.model.built:
            self._figures()  # so that a mistake costs no epoch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs.update(self._figures())

    def _figures(self) -> dict[str, float]:
        maps = attention_maps(self.model, self.inputs, layers=self.layers, max_bytes=self.max_bytes)
        figures = {}
        for key, weights in maps.items():
            real = as_shares(weights)[np.any(weights != 0, axis=-1)]
            for name, each in (("entropy", entropy(real)), ("max_weight", real.max(-1, initial=0))):
                figures[f"{key}/{name}"] = float(each.mean()) if len(real) else math.nan
        return figures
