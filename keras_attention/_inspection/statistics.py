"""How spread out attention is, and a callback that follows it through training."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.tensors import to_floats
from keras_attention._hooks.callbacks import run_first
from keras_attention._inspection.inspector import LayerSelection
from keras_attention._inspection.lineage import MAP_INFO
from keras_attention._inspection.maps import MAX_BYTES, attention_maps

SLACK = 0.02  # the tolerance for a sum of weights, wide enough for bfloat16


def entropy(weights: Any) -> np.ndarray:
    """Measures how spread out each query's attention is, as an entropy in nats.

        entropy = -Σ w log w, summed over the keys

    The entropy is 0 if a query attends to one key, and log n if it attends to n keys equally. A
    padded query, whose weights are all 0, gets 0.

    Args:
        weights: Attention weights, with the keys on the last axis. They must not be negative.

    Returns:
        A NumPy array with the shape of `weights` without the last axis.

    Examples:
        >>> ka.inspection.entropy([[0.5, 0.5, 0.0], [0.0, 1.0, 0.0]]).round(3).tolist()
        [0.693, 0.0]
    """
    weights = to_floats(weights)
    if weights.ndim == 0:
        checks.refuse_shape("weights", "have a last axis of keys", weights.shape)
    if np.any(weights < 0):
        rule = (
            "be probabilities, and so not negative. For linear attention, normalize their absolute "
            "values to sum to 1 in each row"
        )
        checks.refuse("weights", rule, float(weights.min()))
    return np.asarray(0 - np.sum(weights * np.log(np.where(weights > 0, weights, 1)), axis=-1))


def as_shares(weights: np.ndarray) -> np.ndarray:
    """Normalizes |weights| to sum to 1 in each row, unless the weights come from a softmax.

    Linear attention needs this. Rows that merely sum to less than 1 are left unchanged, because the
    rest went to a sink.
    """
    totals = np.abs(weights).sum(axis=-1, keepdims=True)
    if np.all(weights >= 0) and np.all(totals < 1 + SLACK):
        return weights
    return np.asarray(np.abs(weights) / np.where(totals > 0, totals, 1))


def keys_with_weight(weights: np.ndarray) -> np.ndarray:
    """Which keys some query reads, in one example. The others are masked, as padding is."""
    rows = weights.reshape(-1, weights.shape[-1])
    # Some of Keras's layers spread a query that may read nothing evenly, over the padding too.
    is_even = np.all(rows == rows[:, :1], axis=-1)
    return np.asarray(np.any(rows if is_even.all() else rows[~is_even], axis=0))


def real_rows(maps: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Each map's rows without those of padded queries, which Keras and keras-hub give weights too.

    A position is padding if the first self-attention over its sequence does not read it.
    """
    is_real: dict[Any, np.ndarray] = {}
    for key, weights in maps.items():
        info, kept = MAP_INFO.get(weights), weights.any(axis=-1)
        if info and info.has_queries and info.queries and weights.ndim <= 4:
            sequence = info.queries, len(weights), weights.shape[-2]
            if info.queries == info.keys and weights.shape[-2] == weights.shape[-1]:
                is_real.setdefault(sequence, np.array([*map(keys_with_weight, weights)]))
            if sequence in is_real:
                kept &= is_real[sequence][:, None] if weights.ndim == 4 else is_real[sequence]
        yield key, as_shares(weights)[kept]


class AttentionMonitor(keras.callbacks.Callback):
    """A callback that logs how sharp each layer's attention is after every epoch.

    It runs `attention_maps` on one batch, and adds two values to the logs for each map.
    `KEY/entropy` is the entropy of a query's weights, and `KEY/max_weight` is a query's largest
    weight. `KEY` is the map's key, such as `encoder/self`.

    Both values are averaged over the examples, heads and queries. Padded queries are left out, if
    the model masks its padding. The weights of `LinearAttention` may be negative, so their absolute
    values are used, normalized to sum to 1 in each row.

    It runs before the other callbacks wherever you list it, so `CSVLogger`, `TensorBoard` and
    `EarlyStopping` all see its values.

    Args:
        inputs: One batch, in the form that the model takes. If the model's `call` has several
            arguments, pass a tuple of them, or a dict by argument name.
        layers: The layers to monitor, as keys or as layer objects. A block selects every layer
            inside it. The default is all layers.
        max_bytes: The limit on the total size of the maps. Larger maps raise a `ValueError`.

    Examples:
        >>> model = keras.Sequential([keras.Input((None, 8)), ka.AttentionPooling(name="pool")])
        >>> model.compile("adam", "mse")
        >>> x = np.ones((2, 4, 8))
        >>> monitor = ka.inspection.AttentionMonitor(x)
        >>> model.fit(x, x[:, 0], callbacks=[monitor], verbose=0).history["pool/max_weight"]
        [0.25]
    """

    def __init__(
        self, inputs: Any, *, layers: LayerSelection = None, max_bytes: int = MAX_BYTES
    ) -> None:
        super().__init__()
        self.inputs, self.layers, self.max_bytes = inputs, layers, max_bytes

    def on_train_begin(self, logs: Any = None) -> None:
        run_first(self)
        if self.model.built:
            self._figures()  # so that a mistake costs no epoch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs.update(self._figures())

    def _figures(self) -> dict[str, float]:
        maps = attention_maps(self.model, self.inputs, layers=self.layers, max_bytes=self.max_bytes)
        figures = {}
        for key, real in real_rows(maps):
            for name, each in (("entropy", entropy(real)), ("max_weight", real.max(-1, initial=0))):
                figures[f"{key}/{name}"] = float(each.mean()) if len(real) else math.nan
        return figures
