import gc
import os

import ka_examples  # noqa: F401  # isort: skip  (first: it readies the process for Keras)

# Tests compile much and compute little. This leaves XLA's own passes on, and skips LLVM's.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import keras
import pytest

# Tracing makes millions of objects, and each full collection would walk all of TensorFlow again.
gc.freeze()
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
