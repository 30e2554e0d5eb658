"""keras-hub's BERT, converted. Run in Colab's environment, as keras-hub needs an older Keras."""

import sys

import keras_hub
import numpy as np

import keras_attention as ka

preset, folder = sys.argv[1:]
batch = dict(np.load(f"{folder}/batch.npz"))
original = keras_hub.models.BertBackbone.from_preset(preset)
converted = ka.convert(original)
assert all(
    isinstance(x._self_attention_layer, ka.MultiHeadAttention) for x in converted.transformer_layers
)
for name, model in (("original", original), ("converted", converted)):
    maps = np.stack([*ka.inspection.attention_maps(model, batch).values()])
    np.savez(f"{folder}/{name}.npz", maps=maps, **model(batch))
