"""Runs a model once, and collects the weights of its attention layers."""

import math
import weakref
from typing import Any

import numpy as np
from keras import ops, tree

from keras_attention._arguments import checks
from keras_attention._backend.tensors import wide_dtype, widen
from keras_attention._hooks.tap import Call
from keras_attention._inspection.by_hand import Found
from keras_attention._inspection.listening import Choice, Listening
from keras_attention._inspection.roles import RoleFinder
from keras_attention._inspection.weights import bytes_of_weights, run_with_weights

MAX_BYTES = 2**30
# By id, the maps that have more rows than their inputs had examples, as attention in windows does.
# An array does not show that, and `rollout` must know.
IN_PARTS: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def attention_maps(
    model: Any, inputs: Any, *, layers: Choice = None, max_bytes: int = MAX_BYTES
) -> dict[str, np.ndarray]:
    """The weights of each attention call in `model(inputs, training=False)`, in calling order.

    The model need not return its weights, and is left as it was. A key is the layers' names below
    the model, joined by `/`. Further calls of one layer add `:1`, `:2`, and an `AttentionRNN`
    gives one entry. Each map has the shape that `return_attention_scores=True` would give.

    It also reads attention that is written by hand, as in keras-hub's Llama or T5: a call of
    Keras's or our `dot_product_attention`, or a softmax over pairs that then mixes values. Its key
    is that of the innermost layer around it.

    Args:
        model: A built Keras model or layer with attention: this package's layers, Keras's
            `MultiHeadAttention`, `GroupQueryAttention`, `Attention` and `AdditiveAttention`, or
            attention that is written by hand.
        inputs: One batch, as the model takes it. If its `call` has several arguments, a tuple of
            them, or a dict by name.
        layers: Keys or layers to read; all by default. A block picks every layer inside it.
        max_bytes: Maps that would together be larger are refused before they are computed.
            Computing one takes a few times its size.

    Examples:
        >>> model = keras.Sequential([keras.Input((None, 8)), ka.AttentionPooling(name="pool")])
        >>> ka.inspection.attention_maps(model, np.ones((1, 4, 8)))
        {'pool': array([[0.25, 0.25, 0.25, 0.25]], dtype=float32)}
    """
    listening, max_bytes = Listening(model, inputs, layers), checks.integer("max_bytes", max_bytes)
    maps, sizes, roles = {}, [], RoleFinder(inputs)
    listening.inputs = roles.inputs

    def reserve(key: str, size: int) -> None:
        sizes.append(size)
        if sum(sizes) > max_bytes:
            listening.refuse(
                f"The maps up to '{key}' would take {sum(sizes):,} bytes, and `max_bytes` is "
                f"{max_bytes:,}. Pick fewer layers, as in `layers=[{key!r}]`, give fewer or "
                f"shorter inputs, or raise `max_bytes`. The layers are {listening.known}."
            )

    def read(key: str, call: Call) -> Any:
        reserve(key, bytes_of_weights(call))
        roles.hear(key, call)
        result, weights = run_with_weights(call)
        if weights is None:
            listening.refuse(f"'{key}' computes no weights. Leave it out with `layers=[...]`.")
        maps[key] = ops.convert_to_numpy(widen(weights))
        return result

    def read_by_hand(key: str, found: Found) -> None:
        number = np.dtype(wide_dtype(found.place[0].compute_dtype)).itemsize
        reserve(key, number * math.prod(found.shape))
        maps[key] = ops.convert_to_numpy(widen(found.weights()))

    with roles.following():
        listening.run(read, read_by_hand)
    roles.mark(maps)
    batches = [x.shape[0] for x in tree.flatten(inputs) if len(getattr(x, "shape", ()))]
    IN_PARTS.update({id(x): x for x in maps.values() if batches and len(x) > max(batches)})
    return maps
