"""Free decoding, and the alignment picture, for either kind of model."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

import keras_attention as ka


class Decoder:
    """From rows of source ids to the best output for each. An empty row gets an empty one.

    From here on the model does without cuDNN, whose operation in a SavedModel would run only on a
    GPU, and only on sources that are padded on the right.
    """

    def __init__(self, model: keras.Model, start_id: int, end_id: int, beam_size: int = 1) -> None:
        self.start_id = start_id
        turn_off_cudnn(model)
        self.generator = ka.Generator(
            with_limits(model, end_id), end_id, beam_size=beam_size, length_penalty=1.0
        )

    def __call__(self, source: tf.Tensor, **options: Any) -> Any:
        starts = tf.fill((tf.shape(source)[0], 1), self.start_id)
        return self.generator((source, starts), ops.max(limits(source), initial=1), **options)


def turn_off_cudnn(model: keras.Model) -> None:
    for layer in model.layers:
        is_pair = isinstance(layer, keras.layers.Bidirectional)
        for part in (layer.forward_layer, layer.backward_layer) if is_pair else (layer,):
            if isinstance(part, keras.layers.GRU):
                part.use_cudnn = False


def limits(source: Any) -> Any:
    """Each row has a limit of its own, so that no answer depends on the rest of its batch."""
    lengths = ops.sum(ops.cast(ops.not_equal(source, 0), "int32"), axis=1, keepdims=True)
    return ops.where(lengths > 0, 2 * lengths + 10, 1)


class CountingCell(keras.layers.Layer):
    """Gives 1 at the first position, 2 at the second, and so on."""

    state_size = 1

    def call(self, token: Any, states: list[Any]) -> tuple[Any, list[Any]]:
        return states[0] + 1, [states[0] + 1]


def with_limits(model: keras.Model, end_id: int) -> keras.Model:
    """The model, but certain of the end token once a row has reached its limit."""
    source, target = model.inputs
    # `Generator` steps an RNN by its state. It would recompute an `ops.cumsum` for every token.
    counter = keras.layers.RNN(CountingCell(), return_sequences=True)
    counts = counter(ops.expand_dims(ops.cast(target, "float32"), -1))
    has_room = counts < ops.expand_dims(ops.cast(limits(source), "float32"), -1)
    only_end = np.where(np.arange(model.output.shape[-1]) == end_id, 0, -np.inf).astype("float32")
    logits = ops.where(has_room, model((source, target)), only_end)
    return keras.Model((source, target), logits)


def draw_alignment(
    decode: Decoder, source: Any, labels: Callable[[Any], list[str]]
) -> tuple[Any, np.ndarray]:
    """Decodes one row of ids. Returns a figure of where each output token looked, and the ids."""
    result, maps = decode(tf.constant([source], tf.int32), return_attention_scores=True)
    output, (weights,) = result.ids[0, : result.lengths[0]].numpy(), [*maps.values()][-1]
    weights = weights.mean(axis=0) if weights.ndim == 3 else weights  # over any heads
    return ka.plotting.plot_alignment(weights, labels(source), labels(output)).figure, output
