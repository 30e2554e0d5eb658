"""Runs a model once, and collects the weights of its attention layers."""

import math
from typing import Any

import numpy as np

from keras_attention._arguments import checks
from keras_attention._backend.tensors import to_floats, wide_dtype, widen
from keras_attention._hooks.tap import Call
from keras_attention._inspection.by_hand import HandWritten
from keras_attention._inspection.inspector import Inspector, LayerSelection
from keras_attention._inspection.labelled import with_tokens
from keras_attention._inspection.strings import sentences_of
from keras_attention._inspection.weights import attention_of, run_with_weights, shape_of_weights

MAX_BYTES = 2**30


def attention_maps(
    model: Any, inputs: Any, *, layers: LayerSelection = None, max_bytes: int = MAX_BYTES
) -> dict[str, np.ndarray]:
    """Runs a model on one batch, and returns the weights of every attention layer in it.

    The model runs with `training=False` and is not modified. It does not need to return its
    attention weights. The function reads these kinds of attention:

    - This package's layers.
    - Keras's `MultiHeadAttention`, `GroupQueryAttention`, `Attention` and `AdditiveAttention`.
    - Hand-written attention, as in keras-hub's Llama or T5. That means a call of Keras's or this
      package's `dot_product_attention`, or a softmax whose result then weights a sum of values.

    Each map's key is its layer's path inside the model, such as `"encoder/self"`. If a layer is
    called again, the later keys end in `:1`, `:2` and so on. An `AttentionRNN` gives one map for
    all its steps. Hand-written attention gets the key of the innermost layer that contains it.

    Args:
        model: A built Keras model or layer that contains attention.
        inputs: One batch, in the form that the model takes. If the model's `call` has several
            arguments, pass a tuple of them, or a dict by argument name. If a list of strings is
            the only input, and the model holds its tokenizer, the maps carry their tokens.
        layers: The layers to read, as keys or as layer objects. A block selects every layer inside
            it. The default is all layers.
        max_bytes: The limit on the total size of the maps. A `ValueError` is raised before a map
            that would exceed it is computed. Computing a map briefly takes a few times its size.

    Returns:
        A dict from keys to NumPy arrays, in the order in which the layers ran. Each array has the
            shape that its layer gives with `return_attention_scores=True`, such as
            (batch, heads, queries, keys).

    Examples:
        >>> model = keras.Sequential([keras.Input((None, 8)), ka.AttentionPooling(name="pool")])
        >>> ka.inspection.attention_maps(model, np.ones((1, 4, 8)))
        {'pool': array([[0.25, 0.25, 0.25, 0.25]], dtype=float32)}
    """
    inspector, max_bytes = Inspector(model, inputs, layers), checks.integer("max_bytes", max_bytes)
    maps, sizes = {}, []

    def reserve(key: str, layer: Any, shape: Any) -> None:
        sizes.append(
            math.prod(map(int, shape)) * np.dtype(wide_dtype(layer.compute_dtype)).itemsize
        )
        if sum(sizes) > max_bytes:
            inspector.refuse(
                f"The maps up to '{key}' would take {sum(sizes):,} bytes, and `max_bytes` is "
                f"{max_bytes:,}. Pick fewer layers, as in `layers=[{key!r}]`, give fewer or "
                f"shorter inputs, or raise `max_bytes`. The layers are {inspector.attention_paths}."
            )

    def read(key: str, call: Call) -> Any:
        reserve(key, attention_of(call.layer), shape_of_weights(call))
        result, weights = run_with_weights(call)
        if weights is None:
            inspector.refuse(f"'{key}' gives no attention weights. Pass `layers=[...]` without it.")
        maps[key] = to_floats(widen(weights))
        return result

    def read_by_hand(key: str, attention: HandWritten) -> None:
        reserve(key, attention.site.layer, attention.shape)
        maps[key] = attention.weights()

    _, lineage = inspector.run(read, read_by_hand)
    # Each map must own its memory, so that a slice of it has the map itself as its `base`.
    maps = {key: np.require(x, requirements="O") for key, x in maps.items()}
    lineage.annotate(maps)
    sentences = sentences_of(model, inspector.inputs)
    return with_tokens(maps, *sentences) if sentences else maps
