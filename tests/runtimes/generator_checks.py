"""`Generator` on many kinds of model, under another backend."""

import sys

import keras
import numpy as np

import keras_attention as ka
from tests.base import mechanisms
from tests.generation import models as decoding

assert keras.backend.backend() == sys.argv[1]

# `Generator` gives the whole model's text from its caches and states, and follows new weights.
prompts, source = np.array([[1, 5, 3], [0, 0, 4]], "int32"), np.array([[4, 5], [6, 7]], "int32")
for make, given, key in (
    (decoding.ours, prompts, None),
    (decoding.keras_io, [source, prompts], 1),
    (decoding.recurrent, [source, prompts], 1),
):
    generator = ka.Generator(model := make(), None, pad_id=0)
    generator(given, 4)
    expected = decoding.by_definition(decoding.sharp(model), given, key, 4)
    decoding.assert_same(generator(given, 4), expected)
    generator.summary(print_fn=(lines := []).append)
    assert "recomputed" not in lines[0], lines[0]
    assert "without a cache" not in lines[0]

# A mechanism and a step of one's own are cached.
model = decoding.sharp(mechanisms.language_model())
generator = ka.Generator(model, None, pad_id=0)
decoding.assert_same(generator(prompts, 4), decoding.by_definition(model, prompts, None, 4))
ways, ran_again = decoding.summary(generator)
assert (ways["mine"], ways["mean"], ran_again) == ("from a cache", "by its own step", False)

# A window that only the long trial shows.
model, given = decoding.sharp(decoding.far_window(14)), [source[:1], np.tile(prompts[:1], 6)]
result = ka.Generator(model, None, pad_id=0)(given, 2)
decoding.assert_same(result, decoding.by_definition(model, given, 1, 2))
