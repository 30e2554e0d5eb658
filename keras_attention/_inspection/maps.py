"""Runs a model once, and collects the weights of its attention layers."""

import inspect
import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_attention._core import checks
from keras_attention._core.tensorflow_ops import is_ragged, is_traced
from keras_attention._core.tensors import wide_dtype, widen
from keras_attention._layers.base import AttentionBase
from keras_attention._layers.inputs import shape_of
from keras_attention._layers.keras_private import sublayers
from keras_attention._layers.keras_tap import KERAS_LAYERS, KerasCall, tapping_keras
from keras_attention._layers.layer import check_model, required_arguments
from keras_attention._layers.pooling import AttentionPooling
from keras_attention._layers.rnn import AttentionRNN
from keras_attention._layers.scopes import functions_as_python
from keras_attention._layers.tap import Call, tapping

Choice: TypeAlias = str | keras.layers.Layer | Sequence[str | keras.layers.Layer] | None

MAX_BYTES = 2**30


def attention_maps(
    model: Any, inputs: Any, *, layers: Choice = None, max_bytes: int = MAX_BYTES
) -> dict[str, np.ndarray]:
    """The weights of each attention call in `model(inputs, training=False)`, in calling order.

    The model need not return its weights, and is left as it was. A key is the layers' names below
    the model, joined by `/`. Further calls of one layer add `:1`, `:2`, and an `AttentionRNN`
    gives one entry. Each map has the shape that `return_attention_scores=True` would give.

    Args:
        model: A built Keras model or layer with attention layers: this package's, or Keras's
            `MultiHeadAttention`, `GroupQueryAttention`, `Attention` and `AdditiveAttention`.
        inputs: One batch, as the model takes it. If its `call` has several arguments, a tuple of
            them, or a dict by name.
        layers: Keys or layers to read; all by default. A block picks every layer inside it.
        max_bytes: Maps that would together be larger are refused before they are computed.
            Computing one takes a few times its size.

    Example:
        >>> model = keras.Sequential([keras.Input((None, 8)), ka.AttentionPooling(name="pool")])
        >>> ka.inspection.attention_maps(model, np.ones((1, 4, 8)))
        {'pool': array([[0.25, 0.25, 0.25, 0.25]], dtype=float32)}
    """
    check_model(model)
    if hasattr(inputs, "element_spec") or isinstance(inputs, keras.utils.PyDataset):
        checks.refuse("inputs", "be one batch, as in `inputs, _ = next(iter(dataset))`", inputs)
    collector = Collector(model, layers, checks.integer("max_bytes", max_bytes))
    try:
        # The scope discards what the call assigns, such as a stateful RNN's states.
        with (
            tapping(collector.read),
            tapping_keras(collector.paths),
            functions_as_python(),
            keras.StatelessScope(),
        ):
            call_on(model, inputs)
    except Exception:
        if collector.refusal:  # without the paragraph that each enclosing layer has added
            raise ValueError(collector.refusal) from None
        raise
    return collector.result()


def call_on(model: Any, inputs: Any) -> None:
    parameters, required = inspect.signature(model.call).parameters, required_arguments(model)
    if (
        isinstance(inputs, dict)
        and len(inputs) > 1
        and {*required} <= inputs.keys() <= {*parameters}
    ):
        model(**{**inputs, "training": False})
    elif len(required) > 1 and isinstance(inputs, list | tuple):
        model(*inputs, training=False)
    elif len(required) > 1:
        checks.refuse("inputs", f"be a tuple or a dict of {required}, for `call`", type(inputs))
    else:
        model(inputs, training=False)


def paths_below(model: Any) -> dict[Any, str]:
    """Each layer's path. A layer that several blocks share gets its shortest."""
    paths, waiting = {model: model.name}, deque([(model, "")])
    while waiting:
        parent, prefix = waiting.popleft()
        for layer in sublayers(parent):
            if layer not in paths:
                paths[layer] = prefix + layer.name
                waiting.append((layer, f"{paths[layer]}/"))
    return paths


def covers(choice: str, key: str) -> bool:
    return key == choice or key.startswith((f"{choice}/", f"{choice}:"))


def bytes_of_weights(call: Call) -> int:
    def shape(x: Any) -> Any:
        x = x[2] if isinstance(x, tuple) else x  # the mask of a cache, or of a prepared memory
        return tuple(x.bounding_shape()) if is_ragged(x) else shape_of(x)

    layer, given = call.layer, call.arguments
    if isinstance(call, KerasCall):
        return call.count_weights() * np.dtype(wide_dtype(layer.compute_dtype)).itemsize
    layer = layer.attention if isinstance(layer, AttentionRNN) else layer
    query = shape(next(iter(given.values())))
    memory = [shape(given[x]) for x in ("value", "memory", "prepared", "cache") if x in given]
    weights: Any = layer.compute_weights_shape(query, *memory) if memory else query[:-1]
    return math.prod(map(int, weights)) * np.dtype(wide_dtype(layer.compute_dtype)).itemsize


class Collector:
    """Names the calls that the tap hears, and keeps the weights of the chosen ones."""

    def __init__(self, model: Any, layers: Choice, max_bytes: int) -> None:
        self.paths, self.max_bytes = paths_below(model), max_bytes
        inner = {layer.attention for layer in self.paths if isinstance(layer, AttentionRNN)}
        self.known = [
            path
            for layer, path in self.paths.items()
            if isinstance(layer, (AttentionBase, AttentionPooling, AttentionRNN, *KERAS_LAYERS))
            and layer not in inner
        ]
        if not self.known:
            checks.refuse("model", "hold an attention layer, of this package or of Keras", model)
        self.choices = None if layers is None else self.read_choices(layers)
        self.maps: dict[str, np.ndarray] = {}
        self.calls: Counter[str] = Counter()
        self.bytes, self.refusal = 0, ""

    def read_choices(self, layers: Any) -> list[str]:
        paths = {
            **{path: path for path in self.paths.values()},
            **self.paths,
            # An `AttentionRNN` answers for the attention inside it.
            **{x.attention: path for x, path in self.paths.items() if isinstance(x, AttentionRNN)},
        }
        given = layers if isinstance(layers, list | tuple) else [layers]
        if not given or not all(
            x in paths or (isinstance(x, str) and x.rpartition(":")[0] in paths) for x in given
        ):
            checks.refuse("layers", f"pick from {self.known}", layers)
        return [str(paths.get(x, x)) for x in given]

    def read(self, call: Call) -> Any:
        path = self.paths.get(call.layer, call.layer.name)
        key = f"{path}:{self.calls[path]}" if self.calls[path] else path
        self.calls[path] += 1
        if self.choices is not None and not any(covers(x, key) for x in self.choices):
            return call.run()
        if is_traced():
            self.refuse(
                f"'{key}' runs inside a traced function, as under `vectorized_map`, where its "
                "weights have no values. Call it on its own inputs with "
                "`return_attention_scores=True`, or leave it out with `layers=[...]`."
            )
        self.bytes += bytes_of_weights(call)
        if self.bytes > self.max_bytes:
            self.refuse(
                f"The maps up to '{key}' would take {self.bytes:,} bytes, and `max_bytes` is "
                f"{self.max_bytes:,}. Pick fewer layers, as in `layers=[{key!r}]`, give fewer or "
                f"shorter inputs, or raise `max_bytes`. The layers are {self.known}."
            )
        result, weights = call.run_with_weights()
        if weights is None:
            self.refuse(f"'{key}' computes no weights. Leave it out with `layers=[...]`.")
        self.maps[key] = ops.convert_to_numpy(widen(weights))
        return result

    def refuse(self, message: str) -> NoReturn:
        self.refusal = message
        raise ValueError(message)

    def result(self) -> dict[str, np.ndarray]:
        for choice in self.choices or []:
            if not any(covers(choice, key) for key in self.maps):
                checks.refuse("layers", f"pick from the layers that ran, {[*self.calls]}", choice)
        return self.maps
