"""Saves this version's files and interface in a new folder here: `make record`."""

import json
import sys
from dataclasses import replace
from unittest import mock

from ka_examples.cli import planning  # isort: skip  (first: it readies the process for Keras)
from ka_examples.training import translator  # isort: skip  (first: it readies the process for Keras)

import keras
import numpy as np

import keras_attention as ka
from ka_examples.training.loop import train
from ka_examples.training.settings import for_grammar
from tests.helpers import randomize
from tests.released import exports, models, runs, signatures


def write(path, content):
    """One entry a line, so that a diff can be read."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


folder = models.HERE / ka.__version__
if folder.exists():
    sys.exit(f"{folder} is recorded, and must never change. Raise `__version__` first.")
folder.mkdir()
keras.utils.set_random_seed(0)

expected = {}
for name, make in models.MODELS.items():
    model = randomize(make())
    if name == "quantized":
        model.quantize(config=keras.quantizers.Int8QuantizationConfig(activation_quantizer=None))
    model.save(folder / f"{name}.keras")
    model.save_weights(folder / f"{name}.weights.h5")
    expected[name] = np.asarray(model(models.inputs()), float).round(7).tolist()

model = randomize(exports.model())
model.save(folder / "stepper.keras")
exports.export(model, folder / "stepper")
expected["stepper"] = np.asarray(model(models.inputs()[1]), float).round(7).tolist()

small = replace(for_grammar(1), vocabulary_size=290, width=8, depth=1, dropout=0.1)
muon = replace(small.budget, optimizer="muon", xla=False)
recipes = {"bahdanau": small, "transformer": replace(small, depth=2, quick=True, budget=muon)}
for name in runs.MODELS:
    with mock.patch.object(planning, "for_grammar", return_value=recipes[name]):
        run, settings, tokenizer = runs.begin(name, folder / f"translate-{name}")
    model = translator.build(name, tokenizer.vocabulary_size, settings, scale=True)
    batches = translator.batches(runs.SPLITS, tokenizer, settings, seed=0)
    train(model, *batches, replace(settings.budget, steps=3, warmup_steps=1), run.checkpoint)
    model.save(run.out / "model.keras")
    expected[run.out.name] = runs.scores(model, tokenizer)

tokenizer.save(folder / "tokenizer.model")
keras.Sequential([keras.Input((), dtype="string"), tokenizer]).save(folder / "tokenizer.keras")
expected["tokenizer"] = tokenizer(runs.SENTENCES).numpy().tolist()

write(folder / "expected.json", expected)
write(folder / "signatures.json", signatures.interface())
