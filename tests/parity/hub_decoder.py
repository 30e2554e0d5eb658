"""A pretrained decoder of keras-hub. Run in Colab's environment, as `hub_bert.py` is."""

import sys

import keras_hub
import numpy as np

import keras_attention as ka
from keras_attention._convert.hub import OnOurKernels

kind, preset, folder = sys.argv[1:]
batch = dict(np.load(f"{folder}/batch.npz"))
original = getattr(keras_hub.models, kind).from_preset(preset, dtype="float32")
generator = ka.Generator(original, None)
np.save(f"{folder}/texts.npy", generator(batch, 24).ids)
generator.summary(print_fn=(lines := []).append)
assert "recomputed" not in lines[0] and "failed" not in lines[0], lines[0]  # noqa: PT018
models = {"original": original, **{x: ka.convert(original, x) for x in ("plain", "tiled")}}
for name, model in models.items():
    for block in getattr(model, "backbone", model).transformer_layers:
        assert isinstance(block._self_attention_layer, OnOurKernels) == (model is not original)
    logits = model(batch)
    if kind == "Backbone":
        logits = model.token_embedding(logits, reverse=True)
    maps = np.stack([*ka.inspection.attention_maps(model, batch).values()])
    np.savez(f"{folder}/{name}.npz", maps=maps, logits=logits)
