"""What test_backends.py runs on the NumPy backend, and in Keras's NNX mode."""

import sys
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import keras_attention as ka
from tests import reference
from tests.generation import models
from tests.helpers import built, sequences

is_nnx = sys.argv[1] == "jax"
assert (keras.backend.backend(), keras.config.is_nnx_enabled()) == (sys.argv[1], is_nnx)
warnings.simplefilter("error", RuntimeWarning)
warnings.filterwarnings("error", "Rematerialization")

query, value = sequences()
for name in ("multi_head_positions_tiled", "location"):
    layer = built(name, dropout=0.1)
    expected, _ = reference.attention(layer, query, value, weights=layer.get_weights())
    np.testing.assert_allclose(layer(query, value), expected, atol=2e-5)
    assert np.abs(layer(query, value, training=True) - expected).max() > 1e-2

x = models.embed(tokens := models.ids())
x = layers.SimpleRNN(4, return_sequences=True)(ka.LuongAttention()(x, x, use_causal_mask=True))
model, prompts = models.sharp(models.finish(tokens, x)), models.PROMPTS[:1]
generator = ka.Generator(model, None, pad_id=0)
models.assert_same(generator(prompts, 2), models.by_definition(model, prompts, None, 2))
assert not models.summary(generator)[1]
with pytest.raises(ValueError, match="needs the TensorFlow backend"):
    generator.export("unused", 2)
with tempfile.TemporaryDirectory() as folder:
    ka.plotting.view(ka.inspection.attention_maps(model, prompts), [*"abcd"]).save(f"{folder}/page")
    assert "<script" in Path(folder, "page").read_text("utf-8")


def train_a_decoder(dropout):
    inputs = [keras.Input(x.shape[1:]) for x in (query, value)]
    rnn = ka.AttentionRNN(layers.GRUCell(3, dropout=dropout), ka.BahdanauAttention(3))
    model = keras.Model(inputs, rnn(*inputs))
    model.compile("sgd", "mse")
    return model.fit([query, value], np.ones((3, 5, 14)), epochs=2, verbose=0).history["loss"]


if is_nnx:
    first, second = train_a_decoder(0.0)
    assert second < first
    with pytest.raises(ValueError, match="In Keras's NNX mode a cell cannot"):
        train_a_decoder(0.1)
