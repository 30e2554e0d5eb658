import gc
import os

import ka_examples  # noqa: F401  # isort: skip  (first: it readies the process for Keras)

# Tests compile much and compute little. This leaves XLA's own passes on, and skips LLVM's.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import keras
import pytest

from keras_attention._core import attention, scores

# Tracing makes millions of objects, and each full collection would walk all of TensorFlow again.
gc.freeze()
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture
def small_tiles(monkeypatch):
    """So that small inputs span several tiles on every axis. Lists the tiled calls."""
    calls, tiled_mix = [], attention.tiled_mix
    monkeypatch.setattr(
        attention, "tiled_mix", lambda *args, **kw: calls.append(1) or tiled_mix(*args, **kw)
    )
    monkeypatch.setattr(scores.DotProduct, "TILE", (4, 3, 100))
    monkeypatch.setattr(scores.Additive, "TILE", (3, 4, 130))
    monkeypatch.setattr(scores.OwnScore, "TILE", (3, 4, 130))
    return calls
