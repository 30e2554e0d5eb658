import importlib.util
import os

import pytest

from tests.helpers import ROOT, assert_close, normal, padding, run_page, run_python

WITH_TORCH = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="pip install torch")


def run_without_tensorflow(checks, backend, **settings):
    code = f"import tests.runtimes.{checks}"
    environment = {**os.environ, "KERAS_BACKEND": backend, **settings}
    # JAX compiles a thousand single operations here, and its older emitters take half the time.
    environment["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    run_python(backend, code=code, blocked=["tensorflow"], cwd=ROOT, env=environment)


@pytest.mark.parametrize("backend", ["jax", pytest.param("torch", marks=WITH_TORCH)])
@pytest.mark.parametrize(
    "checks",
    [
        *("backend_checks", "kernel_checks", "by_hand_checks", "mechanism_checks", "stream_checks"),
        "padding_checks",
        # `stream_checks` has one model.
        pytest.param("generator_checks", marks=pytest.mark.further),
    ],
)
def test_the_layers_load_agree_decode_and_train(checks, backend):
    run_without_tensorflow(checks, backend)


@pytest.mark.parametrize(("backend", "nnx"), [("numpy", "false"), ("jax", "true")])
def test_the_numpy_backend_and_nnx_mode(backend, nnx):
    run_without_tensorflow("other_mode_checks", backend, KERAS_NNX_ENABLED=nnx)


def test_a_model_without_a_gradient_exports_from_jax(tmp_path):
    code = """
import sys, keras, numpy as np, tensorflow as tf, keras_attention as ka
inputs, x = keras.Input((4, 3)), np.random.default_rng(0).normal(size=(2, 4, 3)).astype("float32")
keras.utils.set_random_seed(0)
model = keras.Model(inputs, ka.MonotonicAttention(2)(inputs, inputs))
expected = model(x)
assert keras.backend.backend() == "jax" and np.any(expected)
model.export(sys.argv[1], verbose=False)
loaded = tf.saved_model.load(sys.argv[1])
np.testing.assert_allclose(loaded.serve(x), expected, atol=1e-6)
"""
    run_python(str(tmp_path), code=code, env={**os.environ, "KERAS_BACKEND": "jax"})


def test_a_subclassed_model_of_ids_is_told_to_tokenize_under_jax():
    code = """
import keras, numpy as np, pytest, keras_attention as ka
class Classifier(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed, self.pool = keras.layers.Embedding(9, 4), ka.AttentionPooling()
    def call(self, ids):
        return self.pool(self.embed(ids))
(model := Classifier())(np.ones((1, 3), "int32"))
assert keras.backend.backend() == "jax"
with pytest.raises(ValueError, match="call your tokenizer on the strings first"):
    ka.inspection.attention_maps(model, ["a b", "c"])
"""
    run_python(code=code, env={**os.environ, "KERAS_BACKEND": "jax"})


@WITH_TORCH
def test_the_manual_s_way_from_pytorch():
    import torch

    theirs = torch.nn.MultiheadAttention(12, 3, batch_first=True)
    state = {name: 0.3 * normal(*x.shape) for name, x in theirs.state_dict().items()}
    theirs.load_state_dict({name: torch.tensor(x) for name, x in state.items()})
    ours = run_page(ROOT / "docs/migration.md")["from_torch"](state, heads=3)
    query, key, value = normal(2, 5, 12), normal(2, 7, 12), normal(2, 7, 12, seed=1)
    padded, hidden = ~padding([7, 4], 7), ~padding([2, 3, 4, 5, 7], 7)
    with torch.no_grad():
        expected = theirs(
            *map(torch.tensor, (query, key, value, padded)),
            attn_mask=torch.tensor(hidden),
            average_attn_weights=False,
        )
    masks = {"value_mask": ~padded, "attention_mask": ~hidden[None]}
    assert_close(ours(query, value, key, **masks, return_attention_scores=True), expected)
