"""LoRA, quantization and dtype policies. `MultiHeadAttention` is held to Keras's layer."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_attention as ka
from tests.helpers import BATCH, KEYS, assert_close, needs, normal, randomize, with_gradients

WIDTH = 8
X = normal(BATCH, KEYS, WIDTH)
pytestmark = pytest.mark.filterwarnings("ignore:.*quantiz:UserWarning")  # of the layers it skips


@keras.saving.register_keras_serializable(package="tests")
class OwnBlock(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention = ka.MultiHeadAttention(2, 4)

    def build(self, shape):
        self.attention.build(shape, shape)

    def call(self, x):
        return self.attention(x, x, use_causal_mask=True)


def model_of(kind, **options):
    x = keras.Input((None, WIDTH))
    return randomize(keras.Model(x, kind(2, 4, name="mha", **options)(x, x, use_causal_mask=True)))


def add_lora(model):
    for role in ("query", "key", "value", "output"):
        getattr(model.layers[-1], f"{role}_dense").enable_lora(2, lora_alpha=3)
    return randomize(model)


def quantize(model):
    model.quantize("int8")
    assert model.layers[-1].key_dense.kernel.dtype in ("int8", tf.int8)
    return model


@pytest.mark.parametrize("change", [add_lora, quantize])
def test_it_gives_keras_s_numbers_through_the_cache_prepare_saving_and_export(change, tmp_path):
    theirs, ours = (change(model_of(x)) for x in (layers.MultiHeadAttention, ka.MultiHeadAttention))
    assert [w.shape for w in ours.weights] == [w.shape for w in theirs.weights]
    expected, layer = theirs(X), ours.layers[-1]
    assert np.abs(expected - model_of(ka.MultiHeadAttention)(X)).max() > 1e-3
    assert_close(*(with_gradients(x, [X], x.trainable_weights) for x in (ours, theirs)), 1e-4)

    _, cache = layer.step(X[:, :-1], layer.init_cache(BATCH, KEYS))
    assert_close(layer.step(X[:, -1], cache)[0], expected[:, -1], 1e-4)
    assert_close(layer.attend(X, layer.prepare(X), use_causal_mask=True), expected, 1e-4)
    ours.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(X), expected, 1e-4)
    ours.export(tmp_path / "saved", verbose=False)
    saved = tf.saved_model.load(tmp_path / "saved")
    assert_close(saved.serve(X), expected, 1e-4)
    assert_close(ka.convert(theirs)(X), expected, 1e-4)


@pytest.mark.parametrize("rounds_inputs", [True, False])
def test_a_quantized_layer_in_a_block_of_one_s_own_loads(rounds_inputs, tmp_path):
    model = randomize(keras.Sequential([keras.Input((None, WIDTH)), OwnBlock()]))
    if rounds_inputs:
        model.quantize("int8")
    else:
        needs(layers.EinsumDense, ["quantization_config"])
        model.quantize(config=keras.quantizers.Int8QuantizationConfig(activation_quantizer=None))
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(X), model(X), 0)


def test_a_policy_map_reaches_each_projection(tmp_path):
    policies = keras.dtype_policies.DTypePolicyMap(default_policy="float32")
    policies["mha/query"] = keras.dtype_policies.get("int8_from_float32")
    policies["mha/value"] = keras.dtype_policies.get("mixed_bfloat16")
    model = model_of(ka.MultiHeadAttention, dtype=policies)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for layer in (model.layers[-1], loaded.layers[-1]):
        parts = layer.query_dense, layer.key_dense, layer.value_dense
        assert [x.quantization_mode for x in parts] == ["int8", None, None]
        assert [x.compute_dtype for x in parts] == ["float32", "float32", "bfloat16"]
        assert_close(layer.step(X, layer.init_cache(BATCH, KEYS))[0], model(X))


def test_a_policy_that_is_changed_after_building_takes_effect():
    layer, at_first = (
        model_of(ka.MultiHeadAttention, qk_norm=True, dtype=x).layers[-1]
        for x in ("float32", "mixed_float16")
    )
    layer.dtype_policy = "mixed_float16"
    assert layer(X, X).dtype == tf.float16
    assert_close(layer(X, X), at_first(X, X), 0)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_quantization_config_is_converted_saved_and_loaded(mode, tmp_path):
    needs(layers.EinsumDense, ["quantization_config"])
    if mode == "int8":  # which rounds its inputs by default
        config = keras.quantizers.Int8QuantizationConfig(activation_quantizer=None)
    else:
        kind, coarse = keras.quantizers.Int4QuantizationConfig, {"value_range": (-7, 7)}
        whole = {"block_size": None} if hasattr(kind(), "block_size") else {}
        config = kind(activation_quantizer=keras.quantizers.AbsMaxQuantizer(**coarse), **whole)
    theirs, by_default = (model_of(layers.MultiHeadAttention) for _ in range(2))
    theirs.quantize(config=config)
    by_default.quantize(mode)
    expected, model = theirs(X), ka.convert(theirs)
    assert np.abs(expected - by_default(X)).max() > 1e-3
    assert isinstance(model.layers[-1], ka.MultiHeadAttention)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    theirs.load_weights(tmp_path / "model.weights.h5")
    for version in (model, keras.saving.load_model(tmp_path / "model.keras"), theirs):
        assert_close(version(X), expected, 1e-4)


# The other layers that have projections.


def other_model(kind):
    x = keras.Input((None, WIDTH))
    if kind == "linear":
        return randomize(keras.Model(x, ka.LinearAttention(2, 4)(x)))
    if kind == "block":
        return randomize(
            keras.Model(x, ka.TransformerBlock(ka.MultiHeadAttention(2), gated=True)(x))
        )
    latent = ka.LatentAttention(2, 4, latent_dim=6, rotary_dim=2, query_latent_dim=4)
    return randomize(keras.Model(x, latent(x, x, use_causal_mask=True)))


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        *(("linear", "LoRA"), ("latent", "int8"), ("block", "int8"), ("block", "LoRA")),
        pytest.param("linear", "int8", marks=pytest.mark.further),
        pytest.param("latent", "LoRA", marks=pytest.mark.further),
    ],
)
@pytest.mark.usefixtures("small_chunks")  # whose graphs are smaller
def test_the_other_layers_through_the_cache_saving_and_export(kind, change, tmp_path):
    model, plain = other_model(kind), other_model(kind)
    layer = model.layers[-1]
    parts = {name: x for name, x in vars(layer).items() if name.endswith("_dense")}
    if change == "LoRA":
        for name, dense in parts.items():
            dense.enable_lora(2)
            dense.lora_kernel_b.assign(0.3 * normal(*dense.lora_kernel_b.shape))
            merged = keras.ops.matmul(dense.lora_kernel_a, dense.lora_kernel_b)
            getattr(plain.layers[-1], name).kernel.assign_add(merged)
        assert_close(model(X), plain(X), 1e-4)
    else:
        model.quantize("int8")
        in_float = {name for name, x in parts.items() if "float" in str(x.kernel.dtype)}
        assert in_float == ({"key_dense", "value_dense"} if kind == "latent" else set())
        assert 1e-4 < np.abs(model(X) - plain(X)).mean() / np.abs(plain(X)).mean() < 0.05
    expected = model(X)
    if kind != "block":
        _, cache = layer.step(X[:, :-1], layer.init_cache(BATCH, KEYS))
        assert_close(layer.step(X[:, -1], cache)[0], expected[:, -1], 1e-4)
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(X), expected, 1e-4)
    model.export(tmp_path / "saved", verbose=False)
    saved = tf.saved_model.load(tmp_path / "saved")
    assert_close(saved.serve(X), expected, 1e-4)
