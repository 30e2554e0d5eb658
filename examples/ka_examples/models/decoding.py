"""Free decoding, and the alignment picture, for either kind of model."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import keras_attention as ka
from ka_examples.models import recurrent, transformer

FAMILIES: dict[str, Any] = {"recurrent": recurrent, "transformer": transformer}


def generate(
    model: keras.Model, source: tf.Tensor, start_id: int, end_id: int, beam_size: int = 1
) -> ka.SearchResult:
    """The best output for each row of `source`. An empty row gets an empty one."""
    found = hypotheses(model, source, start_id, end_id, beam_size)
    return found if beam_size == 1 else ka.SearchResult(*(x[:, 0] for x in found))


def hypotheses(
    model: keras.Model, source: tf.Tensor, start_id: int, end_id: int, beam_size: int
) -> ka.SearchResult:
    # Each row has a limit of its own, so that no answer depends on the rest of its batch.
    lengths = tf.math.count_nonzero(source, axis=1, dtype=tf.int32)
    limits = tf.where(lengths > 0, 2 * lengths + 10, 1)
    longest = tf.reduce_max(tf.concat([limits, [1]], axis=0))
    model_step, state, constants = FAMILIES[model.name].start(model, source, longest)

    def step(ids: tf.Tensor, state: Any, constants: Any) -> tuple[tf.Tensor, Any]:
        logits, inner = model_step(ids, state["model"], constants)
        others = tf.where(tf.range(logits.shape[-1]) == end_id, 0.0, -np.inf)
        logits = tf.where(state["room"][:, None] > 1, logits, others)
        return logits, {"model": inner, "room": state["room"] - 1}

    arguments = (step, {"model": state, "room": limits}, tf.fill(tf.shape(limits), start_id))
    if beam_size == 1:
        return ka.greedy_search(*arguments, end_id, longest, constants=constants)
    return ka.beam_search(
        *arguments, end_id, longest, constants=constants, beam_size=beam_size, length_penalty=1.0
    )


def attention_layers(model: keras.Model) -> list[Any]:
    return [x for x in model.layers if isinstance(x, ka.AttentionBase | ka.AttentionRNN)]


def alignment(model: keras.Model, source: Any, previous: Any) -> np.ndarray:
    """The last attention's weights on the source, over any heads: (batch, target, source)."""
    last = attention_layers(model)[-1]
    (weights,) = ka.inspection.attention_maps(model, (source, previous), layers=last).values()
    return weights.mean(axis=1) if weights.ndim == 4 else weights


def draw_alignment(
    model: keras.Model,
    source: Any,
    start_id: int,
    end_id: int,
    labels: Callable[[Any], list[str]],
    beam_size: int = 1,
) -> tuple[Any, np.ndarray]:
    """Decodes one row of ids. Returns a figure of where each output token looked, and the ids."""
    sources = tf.constant([source], tf.int32)
    result = generate(model, sources, start_id, end_id, beam_size)
    output = result.ids[0, : result.lengths[0]].numpy()
    weights = alignment(model, sources, tf.constant([[start_id, *output[:-1]]], tf.int32))
    return ka.plotting.plot_alignment(weights[0], labels(source), labels(output)).figure, output
