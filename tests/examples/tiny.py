"""A model, a batch and a corpus that train in moments."""

import dataclasses
import gzip
import os

import keras
import numpy as np

import keras_attention as ka
from ka_examples.data import grammar
from ka_examples.training.settings import for_corpus
from tests.helpers import ROOT

# Five rows of unlike lengths: two replicas get neither as many rows nor as many tokens.
LABELS = np.array(
    [[4, 5, 6, 2], [7, 2, 0, 0], [8, 9, 10, 2], [2, 0, 0, 0], [11, 12, 2, 0]], "int32"
)
BATCH = ((LABELS[::-1].copy(), np.roll(LABELS, 1, axis=1)), LABELS)
PAIRS = [pair for pair in grammar.make_pairs(500, seed=0) if len(pair[0]) < 22][:20]
# With this, another process can import `tests.conftest`, which makes tracing much faster.
TESTS_ON_PATH = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "examples")))}


def narrow_settings(width):
    """Stands in for `planning.for_corpus`."""
    return lambda *given: dataclasses.replace(for_corpus(*given), width=width, depth=1)


def tiny_model(dropout=0.0):
    keras.utils.set_random_seed(0)
    inputs = tuple(keras.Input((None,), dtype="int32") for _ in range(2))
    embedding = keras.layers.Embedding(13, 6, keras.initializers.RandomNormal(stddev=3), name="e")
    source, target = map(embedding, inputs)
    attention = ka.MultiHeadAttention(2, 3, dropout=dropout, use_bias=False, implementation="plain")
    return keras.Model(inputs, keras.layers.Dense(13)(attention(target, source)))


def corpus_flags(folder):
    corpus = folder / "pairs.tsv.gz"
    corpus.write_bytes(gzip.compress("".join(f"{a}\t{b}\n" for a, b in PAIRS).encode()))
    return [f"--{name}={corpus}" for name in ("train", "valid", "test")]
