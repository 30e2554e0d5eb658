"""Every layer that has `step` equals its whole call, however the sequence is cut and padded."""

import inspect
import itertools

import numpy as np
import pytest

import keras_attention as ka
from tests.base import mechanisms
from tests.helpers import (
    LINEAR_LAYERS,
    QUERY_KEY_LAYERS,
    STATEFUL_LAYERS,
    WIDTH,
    assert_close,
    normal,
    randomize,
)

LENGTH = 13
LAYERS = {
    **{name: make for name, make in QUERY_KEY_LAYERS.items() if name not in STATEFUL_LAYERS},
    **LINEAR_LAYERS,
    "dot_window": lambda: ka.ScaledDotProductAttention(sliding_window=3),
    "bahdanau_bias": lambda: ka.BahdanauAttention(3, position_bias=ka.ALiBi(1)),
    "gate": lambda: ka.MultiHeadAttention(2, 3, use_gate=True, output_shape=(2, 3)),
    "shared_keys": lambda: mechanisms.SharedKeys(sliding_window=4),
    "distances": mechanisms.Distances,
    "running_mean": mechanisms.RunningMean,
}


def test_the_list_has_every_public_layer_that_declares_a_step():
    public = (getattr(ka, name) for name in ka.__all__)
    stepping = {x for x in public if inspect.isclass(x) and hasattr(x, "init_cache")}
    stepping.remove(ka.Stepper)  # which steps a whole model, and is no layer
    refusing = {x for x in stepping if issubclass(x, ka.StatefulAttention)}
    assert stepping - refusing - {type(make()) for make in LAYERS.values()} == {ka.AttentionBase}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("seed", range(2))
def test_steps_equal_the_whole_call(name, seed):
    random, layer = np.random.default_rng([seed, len(name)]), LAYERS[name]()
    x, real = normal(3, LENGTH, WIDTH, seed=seed), random.random((3, LENGTH)) < 0.75

    def whole():
        if not isinstance(layer, ka.AttentionBase):
            return layer(x, mask=real)
        return layer(x, x, query_mask=real, value_mask=real, use_causal_mask=True)

    whole()
    expected = randomize(layer) and whole()
    x[~real] = 1e6  # which must never be read
    cache, outputs = layer.init_cache(3, getattr(layer, "sliding_window", None) or LENGTH), []
    cuts = [0, *np.flatnonzero(random.random(LENGTH - 1) < 0.4) + 1, LENGTH]
    for start, stop in itertools.pairwise(cuts):
        output, cache = layer.step(x[:, start:stop], cache, mask=real[:, start:stop])
        outputs.append(output)
    assert_close(np.concatenate(outputs, axis=1), expected, 1e-4)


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
