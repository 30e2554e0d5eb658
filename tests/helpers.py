"""Inputs and layers that many tests share. Each axis has its own prime size."""

import functools
import importlib.util
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention._backend.modes import tf  # other backends' checks run without it
from tests.reference import directional_derivatives

ROOT = Path(__file__).parent.parent
BATCH, QUERIES, KEYS, WIDTH = 3, 5, 7, 11


@keras.saving.register_keras_serializable(package="tests")
class Distance(ka.AttentionBase):
    """A user's own score, with a weight of its own."""

    def build(self, query_shape, value_shape, key_shape=None):
        self.stretch = self.add_weight(shape=query_shape[-1:], initializer="ones")
        super().build(query_shape, value_shape, key_shape)

    def score(self, query, key):
        return -ops.sum(ops.square((query[:, :, None] - key[:, None]) * self.stretch), axis=-1)


class NoisyCell(keras.layers.Layer):
    """A user's cell, which advances a seed at every step."""

    state_size = 64

    def __init__(self):
        super().__init__()
        self.dropout = keras.layers.Dropout(0.5, seed=0)

    def call(self, x, states, training=False):
        return self.dropout(ops.ones_like(states[0]), training=training), states


ALL_OPTIONS = {
    "num_key_value_heads": 2,
    "rotary_base": 100.0,
    "qk_norm": True,
    "soft_cap": 2.0,
    "sliding_window": 4,
    "scale": "learned",
}


def positions(heads, dtype=None):
    biases = [ka.ALiBi(heads, dtype=dtype), ka.RelativeBias(heads, 8, 5, dtype=dtype)]
    return {"position_bias": biases, "rotary": ka.Rotary(50.0, width=4, interleaved=True)}


QUERY_KEY_LAYERS = {
    "dot": lambda **kw: ka.ScaledDotProductAttention(**kw),
    "dot_tiled": lambda **kw: ka.ScaledDotProductAttention(implementation="tiled", **kw),
    "multi_head": lambda **kw: ka.MultiHeadAttention(2, 13, value_dim=17, **kw),
    "multi_head_options": lambda **kw: ka.MultiHeadAttention(4, 6, **{**ALL_OPTIONS, **kw}),
    "multi_head_positions_tiled": lambda **kw: ka.MultiHeadAttention(
        2,
        6,
        **{**positions(2, kw.get("dtype")), "implementation": "tiled", **kw},
    ),
    "latent": lambda **kw: ka.LatentAttention(
        2, 3, 13, **{"latent_dim": 9, "rotary_dim": 4, "query_latent_dim": 6, **kw}
    ),
    "bahdanau": lambda **kw: ka.BahdanauAttention(13, **kw),
    "bahdanau_tiled": lambda **kw: ka.BahdanauAttention(13, implementation="tiled", **kw),
    "luong": lambda **kw: ka.LuongAttention(**kw),
    "custom": lambda **kw: Distance(**kw),
}
STATEFUL_LAYERS = {
    "location": lambda **kw: ka.LocationSensitiveAttention(
        13, **{"filters": 2, "kernel_size": 3, **kw}
    ),
    "monotonic": lambda **kw: ka.MonotonicAttention(13, **{"hard": False, **kw}),
    "stepwise": lambda **kw: ka.MonotonicAttention(13, **{"hard": False, "stepwise": True, **kw}),
    "coverage": lambda **kw: ka.CoverageAttention(13, **{"loss_weight": 0.5, **kw}),
}
STATELESS_LAYERS = [*QUERY_KEY_LAYERS]
QUERY_KEY_LAYERS |= STATEFUL_LAYERS
LINEAR_LAYERS = {
    "linear": lambda **kw: ka.LinearAttention(4, 6, 13, **{"num_key_heads": 2, **kw}),
    "linear_channels": lambda **kw: ka.LinearAttention(2, 6, decay="channel", conv_size=2, **kw),
    "linear_plain": lambda **kw: ka.LinearAttention(
        2, 6, decay=None, delta_rule=False, conv_size=None, use_gate=False, scale=0.5, **kw
    ),
}


def takes_one_input(layer):
    is_query_key = isinstance(layer, ka.AttentionBase | ka.AttentionRNN)
    return not is_query_key and getattr(layer, "cross_attention", None) is None


def own_key(layer, key):
    """`key`, for a layer that takes one apart from its values."""
    return None if isinstance(layer, ka.LatentAttention) else key


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def padding(lengths, width):
    return np.arange(width) < np.array(lengths)[:, None]


def sequences(dtype="float32"):
    """A query and a value."""
    return normal(BATCH, QUERIES, WIDTH, dtype=dtype), normal(BATCH, KEYS, WIDTH, dtype=dtype)


def randomize(layer):
    """Biases start at 0 and gains at 1, which would hide mistakes in using them."""
    for i, weight in enumerate(layer.trainable_weights):
        weight.assign(0.4 * normal(*weight.shape, seed=i + 1, dtype="float64"))
    return layer


def built(name, /, **kwargs):
    layer = QUERY_KEY_LAYERS[name](**kwargs)
    layer.build((None, None, WIDTH), (None, None, WIDTH))
    return randomize(layer)


def with_gradients(function, inputs, weights=()):
    """The output, then the gradients of a fixed function of it for each input and weight."""
    inputs = [tf.convert_to_tensor(x) for x in inputs]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        output = function(*inputs)
        loss = tf.reduce_sum(tf.sin(tf.cast(output, tf.float64) + 1))
    return [output, *map(tf.convert_to_tensor, tape.gradient(loss, [*inputs, *weights]))]


def needs(kind, options):
    if not {*options} <= inspect.signature(kind.__init__).parameters.keys():
        pytest.skip("This version of Keras lacks the option.")


def in_mode(mode, function, signature=None):
    if mode == "eager":
        return function
    return tf.function(function, signature, jit_compile=mode == "xla", autograph=False)


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = tf.nest.flatten(actual), tf.nest.flatten(expected)
    for a, b in zip(actual, expected, strict=True):
        a, b = np.asarray(a).astype("float64"), np.asarray(b).astype("float64")
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


@functools.cache
def script(name):
    """An example script as a module. Its folder is not on the path."""
    spec = importlib.util.spec_from_file_location(f"script_{name}", ROOT / f"examples/{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def run_python(*arguments, blocked=(), code=None, check=True, **kwargs):
    """Runs a new interpreter, in which the `blocked` modules cannot be imported."""
    if code is not None:
        block = f"import sys; sys.modules.update(dict.fromkeys({list(blocked)}))\n"
        arguments = ("-c", block + code, *arguments)
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", **kwargs)
    assert not check or result.returncode == 0, result.stderr[-4000:]
    return result


def assert_gradients_match_differences(gradients, output_of, arrays):
    """`gradients` are from `with_gradients`, and `output_of(arrays)` is its output in NumPy."""
    arrays = [np.asarray(x, "float64") for x in arrays]
    directions = [normal(*x.shape, seed=99, dtype="float64") for x in arrays]
    slopes = directional_derivatives(lambda xs: np.sin(output_of(xs) + 1).sum(), arrays, directions)
    along = [np.sum(g.numpy() * d) for g, d in zip(gradients, directions, strict=True)]
    assert_close(along, slopes, 1e-6)


def shown_in(page):
    """The maps that a page of `plotting.view` holds."""
    return json.loads(re.search("const maps = (.*);", page.html)[1])


def run_page(page):
    """Runs the Python blocks of a page of the manual, in order, and returns their names."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    exec("\n".join(blocks), names := {"__name__": "page"})
    return names


def in_steps(step, cache, x, ends, **by_position):
    """The outputs of `step` for the chunks of x that have these `ends`, joined.

    The other arguments are cut along with x. A bias has its queries on its third axis.
    """
    outputs = []
    for part in map(slice, [0, *ends], ends):
        given = {
            name: y[:, :, part] if name == "attention_bias" else y[:, part]
            for name, y in by_position.items()
        }
        output, cache = step(x[:, part], cache, **given)
        outputs.append(output)
    return ops.concatenate(outputs, axis=1)
