"""Every layer that has `step` equals its whole call, however the sequence is cut and padded."""

import functools
import inspect

import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from tests.base import mechanisms
from tests.helpers import (
    LINEAR_LAYERS,
    QUERY_KEY_LAYERS,
    STATEFUL_LAYERS,
    WIDTH,
    assert_close,
    in_steps,
    normal,
    randomize,
)

LENGTH = 13
LAYERS = {
    **{name: make for name, make in QUERY_KEY_LAYERS.items() if name not in STATEFUL_LAYERS},
    **LINEAR_LAYERS,
    "rolling_tiled": lambda: QUERY_KEY_LAYERS["multi_head_positions_tiled"](sliding_window=4),
    "dot_window": lambda: ka.ScaledDotProductAttention(sliding_window=3),
    "bahdanau_bias": lambda: ka.BahdanauAttention(3, position_bias=ka.ALiBi(1)),
    "gate": lambda: ka.MultiHeadAttention(2, 3, use_gate=True, output_shape=(2, 3)),
    "shared_keys": lambda: mechanisms.SharedKeys(sliding_window=4),
    "distances": mechanisms.Distances,
    "running_mean": mechanisms.RunningMean,
    "sinusoids": ka.SinusoidalPositions,
    "learned": lambda: ka.LearnedPositions(LENGTH),
}


def test_the_list_has_every_public_layer_that_declares_a_step():
    public = (getattr(ka, name) for name in ka.__all__)
    stepping = {x for x in public if inspect.isclass(x) and hasattr(x, "init_cache")}
    stepping.remove(ka.Stepper)  # which steps a whole model, and is no layer
    refusing = {x for x in stepping if issubclass(x, ka.StatefulAttention)}
    assert stepping - refusing - {type(make()) for make in LAYERS.values()} == {ka.AttentionBase}


CASES = [
    *((name, "eager", ()) for name in LAYERS),
    ("multi_head", "eager", ("segment_ids", "attention_bias")),
    ("latent", "eager", ("positions",)),
    ("multi_head_options", "saved", ("positions",)),
    ("multi_head", "xla", ("attention_bias",)),
    ("rolling_tiled", "eager", ("segment_ids",)),
    ("rolling_tiled", "graph", ("segment_ids",)),
    ("linear", "xla", ()),
    ("learned", "xla", ()),
    pytest.param("rolling_tiled", "xla", ("segment_ids",), marks=pytest.mark.further),
]


@pytest.mark.parametrize(("name", "mode", "options"), CASES, ids=str)
def test_steps_equal_the_whole_call(name, mode, options, small_tiles, tmp_path):
    random, layer = np.random.default_rng(len(name)), LAYERS[name]()
    x, real = normal(3, LENGTH, WIDTH), random.random((3, LENGTH)) < 0.75
    # Some chunks are longer than a rolling cache, and some wrap around it.
    ends = [2, 3, 9, 10, 11, LENGTH] if mode != "xla" else [6, 7, LENGTH]
    slots = getattr(layer, "sliding_window", None) or LENGTH
    given = {
        "segment_ids": (np.arange(LENGTH) + np.arange(3)[:, None]) // 5,
        "attention_bias": normal(1, 2, LENGTH, LENGTH),
        "positions": random.integers(99, size=(3, LENGTH)),
    }
    given = {option: given[option] for option in options}

    def whole():
        if not isinstance(layer, ka.AttentionBase):
            return layer(x, mask=real)
        return layer(x, x, query_mask=real, value_mask=real, use_causal_mask=True, **given)

    whole()
    expected = randomize(layer) and whole()
    x[~real] = 1e6 if name == "running_mean" else np.nan  # which must never be read
    uncut = {"segment_ids": given.pop("segment_ids")} if "segment_ids" in given else {}
    root = tf.Module()
    root.weights = [w.value for w in layer.weights]
    root.step = functools.partial(layer.step, **uncut)
    if mode != "eager":
        root.step = tf.function(
            root.step, jit_compile=mode == "xla", autograph=False, reduce_retracing=True
        )
    small_tiles.clear()

    def stepped():
        return in_steps(root.step, layer.init_cache(3, slots), x, ends, mask=real, **given)

    assert_close(stepped(), expected, 1e-4)
    assert small_tiles or not name.endswith("_tiled")
    if mode == "saved":
        tf.saved_model.save(root, tmp_path)
        root = tf.saved_model.load(tmp_path)
        assert_close(stepped(), expected, 1e-4)


def test_inputs_with_their_own_heads_and_separate_keys_and_values():
    query, key, value = normal(2, 4, 5, 3), normal(2, 2, 5, 3), normal(2, 2, 5, 7)
    layer = ka.ScaledDotProductAttention()
    expected = layer(query, value, key, use_causal_mask=True)
    cache = layer.init_cache(2, 5)
    for part in (slice(0, 4), slice(4, 5)):
        output, cache = layer.step(
            query[:, :, part], cache, value=value[:, :, part], key=key[:, :, part]
        )
        assert_close(output, expected[:, :, part])


@pytest.mark.parametrize("name", STATEFUL_LAYERS)
def test_attention_with_a_state_refuses(name):
    layer = STATEFUL_LAYERS[name]()
    for call in (lambda: layer.init_cache(1, 4), lambda: layer.step(None, None)):
        with pytest.raises(NotImplementedError, match="`attend_step`"):
            call()
