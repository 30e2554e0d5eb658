import csv
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_attention as ka
from keras_attention._core import scores
from keras_attention.inspection import AttentionMonitor, attention_maps, entropy
from tests.helpers import QUERY_KEY_LAYERS, WIDTH, assert_close, built, normal, randomize, sequences

# Keras hands a mask on to a nested model, as the maps below show, yet warns that it does not.
pytestmark = pytest.mark.filterwarnings(r"ignore:Layer .* \(of type Functional\) was passed")

IDS = np.array([[3, 4, 5, 6, 7], [8, 9, 0, 0, 0]])


def block(name):
    x = keras.Input((None, 8))
    return keras.Model(x, ka.MultiHeadAttention(3, 4, dropout=0.5, name="self")(x, x), name=name)


@pytest.fixture(scope="module")
def nested():
    """A model that returns no weights, and the weights that its layers give when asked."""
    ids, first, second = keras.Input((None,), dtype="int32"), block("first"), block("first_2")
    embed, pool = layers.Embedding(10, 8, mask_zero=True), ka.AttentionPooling(name="pool")
    rnn = ka.AttentionRNN(layers.GRUCell(6), ka.MultiHeadAttention(2, 4), name="rnn")
    memory = first(second(first(embed(ids))))
    model = randomize(keras.Model(ids, pool(rnn(embed(ids), memory))))

    x, expected = embed(IDS), {}
    for key, part in (("first/self", first), ("first_2/self", second), ("first/self:1", first)):
        x, expected[key] = part.get_layer("self")(x, x, return_attention_scores=True)
    x, expected["rnn"] = rnn(embed(IDS), x, return_attention_scores=True)
    _, expected["pool"] = pool(x, return_attention_scores=True)
    return model, expected


def assert_maps(maps, expected):
    assert list(maps) == list(expected)
    assert_close(list(maps.values()), list(expected.values()))


def test_nested_shared_compiled_and_reloaded(nested, tmp_path):
    model, expected = nested
    model.compile("sgd", jit_compile=True)
    model.optimizer.build(model.trainable_weights)
    before = model(IDS)
    model.save(tmp_path / "model.keras")
    for version in (model, keras.saving.load_model(tmp_path / "model.keras")):
        assert_maps(attention_maps(version, IDS), expected)
        assert_close(version(IDS), before)
    assert model.jit_compile


@pytest.mark.parametrize("name", QUERY_KEY_LAYERS)
def test_every_layer_in_a_subclassed_model_whose_call_is_compiled(name):
    class Mine(keras.Model):
        def __init__(self):
            super().__init__()
            self.attention = built(name, name="mine")

        def build(self, shape):
            pass

        @tf.function(jit_compile=True, autograph=False)
        def call(self, inputs):
            return self.attention(*inputs, use_causal_mask=True)

    model, inputs = Mine(), sequences()
    model.call.get_concrete_function(inputs)
    model.build(None)
    _, weights = model.attention(*inputs, use_causal_mask=True, return_attention_scores=True)
    assert_maps(attention_maps(model, inputs), {"mine": weights})
    assert not tf.config.functions_run_eagerly()


def test_step_by_step_methods_and_calls_that_ask_for_weights_themselves():
    class Decoder(layers.Layer):
        def __init__(self):
            super().__init__()
            self.attention = built("multi_head", name="mha")
            self.rnn = ka.AttentionRNN(layers.GRUCell(3), ka.BahdanauAttention(4), name="rnn")

        def build(self, shape):
            self.rnn.build(shape, shape)

        def call(self, x, **ask):
            memory, states = self.rnn.attention.prepare(x), self.rnn.get_initial_state(3)
            return [
                self.attention.attend(x, self.attention.prepare(x), **ask),
                self.attention.step(x, self.attention.init_cache(3, 9), **ask),
                self.rnn.step(x[:, 0], states, memory, **ask),
                self.attention(x, x, return_attention_scores=True),
            ]

    layer, (x, _) = Decoder(), sequences()
    weights = [result[-1] for result in layer(x, return_attention_scores=True)]
    keys = ["mha", "mha:1", "rnn", "mha:2"]
    assert_maps(attention_maps(layer, x), dict(zip(keys, weights, strict=True)))


def test_ragged_inputs():
    x = keras.Input((None, 2), ragged=True)
    model = keras.Model(x, ka.ScaledDotProductAttention(name="dot")(x, x))
    ragged = tf.ragged.constant([[[1.0, 1.0]] * 2, [[1.0, 1.0]]], ragged_rank=1)
    assert attention_maps(model, ragged)["dot"].tolist() == [[[0.5] * 2] * 2, [[1, 0], [0, 0]]]


def test_a_sequential_model_keeps_its_states_and_an_error_leaves_nothing_behind():
    class Fails(layers.Identity):
        armed = False

        def call(self, x):
            if self.armed:
                raise RuntimeError("planted")
            return x

    stateful = layers.GRU(4, stateful=True, return_sequences=True)
    model = keras.Sequential(
        [keras.Input((5, WIDTH), 3), stateful, ka.AttentionPooling(name="pool"), Fails()]
    )
    x, before = sequences()[0], [v.numpy() for v in model.variables]
    assert attention_maps(model, x)["pool"].shape == (3, 5)
    model.layers[-1].armed = True
    with pytest.raises(RuntimeError, match="planted"):
        attention_maps(model, x, max_bytes=60)
    assert_close([v.numpy() for v in model.variables], before, 0)
    assert not tf.config.functions_run_eagerly()
    model.layers[-1].armed = False
    model(x)  # a listener that stayed would now be over its limit
    assert np.any(stateful.states[0])


def test_picking_layers(nested):
    model, expected = nested
    for choice, keys in (
        ("first", ["first/self", "first/self:1"]),
        (["first/self:1", "pool"], ["first/self:1", "pool"]),
        (model.get_layer("first_2"), ["first_2/self"]),
        (model.get_layer("rnn").attention, ["rnn"]),
    ):
        assert_maps(attention_maps(model, IDS, layers=choice), {k: expected[k] for k in keys})
    for choice in ("frist", "pool:1", [], layers.Dense(1)):
        with pytest.raises(ValueError, match=r"`layers` must pick from.*'first/self'"):
            attention_maps(model, IDS, layers=choice)


def test_a_map_too_large_is_refused_before_it_is_computed():
    x = keras.Input((None, 2))
    y = ka.ScaledDotProductAttention(sliding_window=2, name="long")(x, x)
    model, long = keras.Model(x, ka.AttentionPooling(name="pool")(y)), normal(1, 200_000, 2)
    with pytest.raises(ValueError, match=r"^The maps .*160,000,000,000 bytes.*layers=.*'pool'"):
        attention_maps(model, long)
    assert attention_maps(model, long[:, :20_000], layers="pool")["pool"].shape == (1, 20_000)


def test_additive_scores_made_in_parts_are_the_same(monkeypatch):
    layer, inputs = built("bahdanau"), sequences()
    whole = layer(*inputs, return_attention_scores=True)
    monkeypatch.setattr(scores, "MOST_HIDDEN_ELEMENTS", 1)
    assert_close(layer(*inputs, return_attention_scores=True), whole)


def test_refusals():
    x = keras.Input((5, 8))
    stock = keras.Model(x, layers.Dense(2)(x))
    traced = layers.Lambda(lambda x: tf.vectorized_map(traced.pool, x[None]))
    traced.pool = ka.AttentionPooling()
    traced.pool.build(x.shape)
    traced.build(x.shape)
    for model, inputs, message in (
        (traced, normal(2, 5, 8), "inside a traced function"),
        (tf.Module(), IDS, "load the `.keras` file"),
        (keras.Sequential([ka.AttentionPooling()]), IDS, "be built"),
        (stock, normal(2, 5, 8), "hold an attention layer"),
        (block("block"), tf.data.Dataset.from_tensors(IDS), "one batch"),
    ):
        with pytest.raises(ValueError, match=re.escape(message)):
            attention_maps(model, inputs)


def test_entropy():
    weights = [[1 / 4] * 4, [0, 1, 0, 0], [0] * 4, [1 / 2, 1 / 4, 1 / 4, 0]]
    for form in (weights, tf.constant(weights, tf.bfloat16), np.array(weights, "float16")):
        assert_close(entropy(form), np.log(2) * np.array([2, 0, 0, 1.5]))
    with pytest.raises(ValueError, match="not negative"):
        entropy([2.0, -1.0])


def test_the_monitor_s_figures_reach_a_logger_listed_before_it_and_leave_padding_out(tmp_path):
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(10, 8, mask_zero=True)(ids)
    # With a kernel of zeros, a query spreads evenly over the real keys: 5 of them, or 2.
    even = ka.MultiHeadAttention(3, 4, kernel_initializer="zeros", trainable=False, name="even")
    model = keras.Model(ids, ka.AttentionPooling(name="pool")(even(x, x) + x))
    model.compile(keras.optimizers.Adam(0.1), "mse")
    callbacks = [keras.callbacks.CSVLogger(tmp_path / "log.csv"), AttentionMonitor(IDS)]
    model.fit(IDS, normal(2, 8), epochs=2, verbose=0, callbacks=callbacks)
    first, last = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert float(last["even/entropy"]) == pytest.approx((5 * np.log(5) + 2 * np.log(2)) / 7)
    assert float(last["even/max_weight"]) == pytest.approx(2 / 7)
    now = attention_maps(model, IDS)["pool"].max(axis=-1).mean()
    assert float(first["pool/max_weight"]) != float(last["pool/max_weight"]) == pytest.approx(now)


def test_four_threads_change_nothing_for_each_other_or_for_the_process():
    inside, traces = threading.Barrier(5, timeout=60), []

    class Waits(layers.Identity):
        @tf.function(autograph=False)
        def call(self, x):
            inside.wait()
            inside.wait()
            return x

    model = keras.Sequential([keras.Input((None, 2)), Waits(), ka.AttentionPooling(name="pool")])
    counted = tf.function(lambda: traces.append(tf.executing_eagerly()))
    before = dict(vars(type(counted)))
    with ThreadPoolExecutor(4) as pool:
        maps = [pool.submit(attention_maps, model, np.ones((1, n, 2))) for n in range(1, 5)]
        inside.wait()
        during = counted(), counted(), tf.config.functions_run_eagerly()
        inside.wait()
    assert [x.result()["pool"].shape for x in maps] == [(1, n) for n in range(1, 5)]
    assert (during[-1], tf.config.functions_run_eagerly(), traces) == (False, False, [False])
    assert dict(vars(type(counted))) == before
