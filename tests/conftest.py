import collections
import functools
import gc
import math
import os
from unittest import mock

# Tests compile much and compute little. This leaves XLA's own passes on, and skips LLVM's.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
)

import ka_examples  # noqa: F401  # isort: skip  (first: it readies the process for Keras)

import keras
import pytest
import tensorflow as tf
from tensorflow.python.util import tf_stack

from keras_attention._base.own_score import OwnScore
from keras_attention._core import kernels, scores
from keras_attention._core.kernels import costs
from keras_attention._core.linear import chunked
from keras_attention._generation.decoder import Decoder
from keras_attention._search.common import Texts
from tests.sampling import covering

# Tracing makes millions of objects, and each full collection would walk all of TensorFlow again.
gc.freeze()
gc.set_threshold(50_000)
tf.debugging.disable_traceback_filtering()  # it wraps every operation
tf_stack.extract_stack = functools.cache(tf_stack.extract_stack)  # or each one walks pytest's stack


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    sweeps = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep"):
            sweeps[item.function].append(item)
    for cases in sweeps.values():
        sample = covering([tuple(map(repr, x.callspec.params.values())) for x in cases])
        sample = sample[:: cases[0].get_closest_marker("sweep").kwargs.get("every", 1)]
        for i, item in enumerate(cases):
            if i not in sample:
                item.add_marker("further")


@pytest.fixture(autouse=True, scope="module")
def frozen_survivors():
    """Keras collects garbage itself, as in `quantize`, and would walk every graph kept so far."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def graph_optimizer(request):
    """Optimizing a small graph takes longer than running it, so only some folders' graphs are.

    Those have the kernels, the manual's code and the scripts, which run as they do for users.
    """
    is_optimized = {"core", "test_docs.py", "examples", "runtimes"} & {
        *request.path.relative_to(request.config.rootpath).parts
    }
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not is_optimized})


@pytest.fixture(autouse=True)
def seeded():
    with mock.patch.object(tf.random, "set_seed"):  # which would drop every compiled kernel
        keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def no_fallback(request, monkeypatch):
    """Running the whole model could hide a broken cache, so here that gives no text."""

    def nothing(decoder, given, sizes):
        rows = tf.shape(given.prompts.lengths)[0] * decoder.options.num_results
        texts = Texts.empty((rows,), given.limit, -1)
        return texts._replace(lengths=texts.lengths + 1, scores=texts.scores + math.nan)

    if not request.node.get_closest_marker("fallback"):
        monkeypatch.setattr(Decoder, "without_cache", nothing)


@pytest.fixture
def small_tiles(monkeypatch):
    """So that small inputs span several tiles on every axis. Lists the tiled calls."""
    calls = []

    def listed(kernel):
        return kernel._replace(run=lambda *args: calls.append(1) or kernel.run(*args))

    listing = [listed(x) if x.name == "tiled" else x for x in kernels.KERNELS]
    monkeypatch.setattr(kernels, "KERNELS", listing)
    monkeypatch.setattr(scores.DotProduct, "TILE", (4, 3, 100))
    monkeypatch.setattr(scores.Additive, "TILE", (3, 4, 130))
    monkeypatch.setattr(OwnScore, "TILE", (3, 4, 130))
    return calls


@pytest.fixture
def small_budget(monkeypatch):
    """So that `auto` tiles the scores of 2 × 100 × 100 pairs, and not those of the usual inputs."""
    monkeypatch.setitem(costs.PLAIN_BYTES, "cpu", 2**14)


@pytest.fixture
def small_chunks(monkeypatch):
    """So that short inputs span several chunks of linear attention."""
    monkeypatch.setattr(chunked, "LONGEST_CHUNK", 4)
