"""Every layer and every part comes back, by each way in which TensorFlow's users save."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka
from tests.helpers import WIDTH, assert_close, normal, randomize

X = normal(2, 5, WIDTH)
register = keras.saving.register_keras_serializable(package="saving")


def around(layer):
    x = keras.Input((None, WIDTH))
    return keras.Model(x, layer(x, x))


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def with_every_part():
    x, bias = keras.Input((None, WIDTH)), ka.RelativeBias(2, 8, 5)
    options = {"scale": "learned", "use_sinks": True, "dropout": 0.1}
    attention = ka.MultiHeadAttention(
        2, 2, use_gate=True, qk_norm=True, position_bias=bias, **options
    )
    biases = [ka.ALiBi(1), ka.RelativeBias(1, 8, 5)]
    cells = [layers.GRUCell(2, dropout=0.1), layers.LSTMCell(2)]
    y = ka.AttentionRNN(cells, ka.LocationSensitiveAttention(2, position_bias=biases))(
        x, attention(x, x)
    )
    y = ka.LatentAttention(2, 2, latent_dim=3, rotary_dim=2, query_latent_dim=3)(y, x)
    y = ka.LinearAttention(2, 2)(ka.LuongAttention()(y, x))
    return keras.Model(x, ka.AttentionPooling(dropout=0.1)(ka.HashedDropout(0.1)(y)))


@pytest.fixture(scope="module")
def trained():
    return randomize(with_every_part())


@pytest.mark.parametrize("how", ["keras", "weights", "checkpoint"])
def test_every_weight_is_restored(how, trained, tmp_path):
    fresh = reloaded(trained, tmp_path) if how == "keras" else with_every_part()
    if how == "weights":
        trained.save_weights(tmp_path / "a.weights.h5")
        fresh.load_weights(tmp_path / "a.weights.h5")
    if how == "checkpoint":
        path = tf.train.Checkpoint(model=trained).save(str(tmp_path / "checkpoint"))
        tf.train.Checkpoint(model=fresh).restore(path).assert_consumed()
    assert_close(fresh.get_weights(), trained.get_weights(), 0)


def test_a_module_and_an_export_hold_every_weight_and_seed(trained, tmp_path):
    module, spec = tf.Module(), [tf.TensorSpec(X.shape)]
    module.model = trained
    module.serve = tf.function(lambda x: trained(x), spec, autograph=False)
    module.noisy = tf.function(lambda x: trained(x, training=True), spec, autograph=False)
    tf.saved_model.save(module, tmp_path / "module")
    trained.export(tmp_path / "export", input_signature=spec, verbose=False)
    for name in ("export", "module"):
        loaded = tf.saved_model.load(tmp_path / name)
        assert_close(loaded.serve(X), trained(X), 1e-4)
    assert not np.array_equal(loaded.noisy(X), loaded.noisy(X))


@register
class Sharp(ka.AttentionBase):
    def __init__(self, sharpness=1.0, **kwargs):
        super().__init__(**kwargs)
        self.sharpness = sharpness

    def score(self, query, key):
        return ops.einsum("bqd,bkd->bqk", query, key) * np.sum(self.sharpness)


@register
class Wider(ka.BahdanauAttention):
    def __init__(self, units, times=1, **kwargs):
        super().__init__(units * times, scale=True, **kwargs)


@register
class Slower(ka.Rotary):
    def __init__(self, slowness=1.0, **kwargs):
        super().__init__(**kwargs)
        self.slowness = slowness

    def frequencies(self, key_dim):
        return super().frequencies(key_dim) / self.slowness


@register
class Steeper(ka.ALiBi):
    def __init__(self, num_heads, steepness=1.0, **kwargs):
        super().__init__(num_heads, **kwargs)
        self.steepness = steepness

    def bias(self, query_positions, key_positions):
        return self.steepness * super().bias(query_positions, key_positions)


@register
class Slope(ka.PositionBias):
    def __init__(self, slope=0.0, **kwargs):
        super().__init__(**kwargs)
        self.slope = slope

    def bias(self, query_positions, key_positions):
        return self.slope * ops.cast(key_positions, "float32")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Sharp(np.float32(0.1), position_bias=Slope(0.5)),
        lambda: Wider(2, 3),
        lambda: ka.MultiHeadAttention(2, 4, rotary=Slower(7.0), position_bias=Steeper(2, 30.0)),
    ],
)
def test_a_subclass_with_no_config_keeps_its_arguments(make, tmp_path):
    model = randomize(around(make()))
    assert_close(reloaded(model, tmp_path)(X), model(X), 0)


def test_an_argument_that_no_config_can_hold_is_named(tmp_path):
    with pytest.raises(ValueError, match="`sharpness` is not a number"):
        around(Sharp(np.ones(2, "float32"))).save(tmp_path / "model.keras")


@register
class Block(layers.Layer):
    """Loading makes its attention anew, and unquantized."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention = ka.MultiHeadAttention(2, 4)

    def build(self, query_shape, value_shape):
        self.attention.build(query_shape, value_shape)

    def call(self, query, value):
        return self.attention(query, value)


@pytest.mark.filterwarnings("ignore:.*quantiz:UserWarning")  # of the layers that it skips
@pytest.mark.parametrize("mode", ["int8", "int4", "float8"])
def test_a_quantized_block_loads(mode, tmp_path):
    if mode == "int4" and keras.version() < "3.11":
        pytest.skip("This version of Keras lacks int4.")
    model = randomize(around(Block()))
    model.quantize(mode)
    loaded = reloaded(model, tmp_path)
    assert loaded.layers[-1].attention.output_dense.quantization_mode == mode
    assert_close(loaded(X), model(X), 0)
