"""What every layer must do as a Keras layer."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_attention as ka
from tests.helpers import (
    LINEAR_LAYERS,
    QUERY_KEY_LAYERS,
    STATEFUL_LAYERS,
    WIDTH,
    assert_close,
    normal,
    randomize,
    run_python,
    takes_one_input,
    with_gradients,
)


def decoder(cell, attention, input_feeding):
    def make(dropout=0.0, seed=None, **kwargs):
        options = {"dropout": dropout, "seed": seed, **kwargs}
        attending = QUERY_KEY_LAYERS[attention](**options)
        return ka.AttentionRNN(cell(**options), attending, input_feeding=input_feeding, **kwargs)

    return make


def block(attention, cross=None, **own):
    def make(dropout=0.0, seed=None, **kwargs):
        attending = {**QUERY_KEY_LAYERS, **LINEAR_LAYERS}[attention](**kwargs)
        crossing = cross and QUERY_KEY_LAYERS[cross](**kwargs)
        options = {"dropout": dropout, "seed": seed, **own, **kwargs}
        return ka.TransformerBlock(attending, 13, cross_attention=crossing, **options)

    return make


LAYERS = {
    **QUERY_KEY_LAYERS,
    "latent": lambda **kw: QUERY_KEY_LAYERS["latent"](use_sinks=True, **kw),  # tests sinks too
    "pooling": lambda **kw: ka.AttentionPooling(13, **kw),
    "rnn": decoder(lambda **kw: layers.GRUCell(WIDTH, **kw), "bahdanau", False),
    "rnn_stacked_feeding": decoder(
        lambda **kw: [layers.GRUCell(4, **kw), layers.LSTMCell(5, **kw)], "multi_head_options", True
    ),
    "linear": lambda dropout=0.0, seed=None, **kw: LINEAR_LAYERS["linear"](**kw),
    "dropout": lambda dropout=0.0, **kw: ka.HashedDropout(dropout, **kw),
    "block": block("multi_head", norm_first=False, activation="relu"),
    "block_decoder": block("linear_plain", "luong", gated=True, norm="rms", use_bias=False),
    "sinusoids": lambda dropout=0.0, seed=None, **kw: ka.SinusoidalPositions(50.0, False, **kw),
    "learned": lambda dropout=0.0, seed=None, **kw: ka.LearnedPositions(400, **kw),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def apply(layer, query, value, **kwargs):
    if takes_one_input(layer):
        return layer(value, **kwargs)
    return layer(query, value, **kwargs)


def model_of(layer):
    """Its batch and lengths are unknown, and vectors of zeros are padding."""
    inputs = [keras.Input((None, WIDTH), dtype=layer.variable_dtype) for _ in range(2)]
    masking = layers.Masking(dtype=layer.variable_dtype)
    query, value = map(masking, inputs)
    # Older Keras loads no model with an unused input.
    if takes_one_input(layer):
        value = masking(inputs[1] + 0 * keras.ops.sum(inputs[0], axis=1, keepdims=True))
    return randomize(keras.Model(inputs, apply(layer, query, value)))


def batch(size=3, queries=5, keys=7):
    query, value = normal(size, queries, WIDTH), normal(size, keys, WIDTH)
    query[0, 2:] = value[1, 3:] = 0
    return [query, value]


@every_layer
def test_config_round_trip(name):
    layer = LAYERS[name](dropout=0.25, seed=3, dtype="mixed_float16")
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
    twin = keras.saving.deserialize_keras_object(config)
    assert twin.get_config() == layer.get_config()
    outputs = [model_of(x)(batch(), training=True) for x in (layer, twin)]
    assert_close(*outputs, 0)


@every_layer
@pytest.mark.sweep(every=3)
def test_eager_graph_and_xla_agree_on_unknown_shapes(name, small_budget, small_chunks):
    model = model_of(LAYERS[name]())

    def results(*inputs):
        return with_gradients(
            lambda q, v: model([q, v]) + 0 * tf.reduce_sum(q), inputs, model.trainable_weights
        )

    signature = [tf.TensorSpec((None, None, WIDTH))] * 2
    graph, xla = (
        tf.function(results, signature, jit_compile=j, autograph=False) for j in (False, True)
    )
    # In the second batch, `auto` takes the tiled path at run time.
    for inputs in (
        batch(),
        batch(2, 4, 3) if "rnn" in name or name in STATEFUL_LAYERS else batch(2, 100, 270),
    ):
        expected = results(*inputs)
        for compiled in (graph, xla):
            for actual, wanted in zip(compiled(*inputs), expected, strict=True):
                size = max(1.0, np.abs(wanted).max())
                assert_close(actual / size, wanted / size, 1e-4)


@every_layer
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-5), ("mixed_float16", 2e-2), ("mixed_bfloat16", 0.15)]
)
def test_dtypes(name, dtype, tolerance):
    layer = LAYERS[name](dtype=dtype)
    model = model_of(layer)
    query, value = batch()
    output, *gradients = with_gradients(
        lambda v: model([tf.constant(query), v]), [value], model.trainable_weights
    )
    assert output.dtype.name == model.output.dtype == layer.compute_dtype
    assert all(np.isfinite(g).all() for g in gradients)
    assert_close(output, model_of(LAYERS[name]())(batch()), tolerance)


@every_layer
@pytest.mark.sweep(every=4)
def test_fit_with_dropout_moves_every_weight_and_lowers_the_loss(name):
    inner = model_of(LAYERS[name](dropout=0.1))
    model = keras.Model(inner.inputs, layers.Dense(1)(inner.output))
    model.compile(keras.optimizers.Adam(0.02), "mse", jit_compile="rnn" in name or "multi" in name)
    inputs, before = batch(), [w.numpy() for w in model.trainable_weights]
    targets = np.full(model(inputs).shape, 3.0)
    data = tf.data.Dataset.from_tensors((tuple(inputs), targets)).repeat()
    losses = model.fit(data, steps_per_epoch=15, epochs=2, shuffle=False, verbose=0).history["loss"]
    assert losses[1] < losses[0]
    assert all(
        (w.numpy() != old).any() for w, old in zip(model.trainable_weights, before, strict=True)
    )


@pytest.mark.parametrize(
    "name", [x for x in LAYERS if x not in ("dropout", "sinusoids", "learned")]
)
def test_symbolic_shapes_of_output_and_weights(name):
    layer = LAYERS[name]()
    for shapes in ([(None, None), (None, None)], [(3, 5), (3, 7)]):
        inputs = [keras.Input(batch_shape=(*shape, WIDTH)) for shape in shapes]
        symbols = apply(layer, *inputs, return_attention_scores=True)
        for symbol, real in zip(
            symbols, apply(layer, *batch(), return_attention_scores=True), strict=True
        ):
            unknown = {3: None, 5: None, 7: None} if shapes[0][0] is None else {}
            assert symbol.shape == tuple(unknown.get(n, n) for n in real.shape)
            assert symbol.dtype == real.dtype.name


def test_initializers_regularizers_and_constraints_reach_every_weight():
    options = {
        "kernel_initializer": "ones",
        "kernel_regularizer": keras.regularizers.L1(1.0),
        "kernel_constraint": "non_neg",
    }
    biased = {
        **options,
        "bias_initializer": "ones",
        "bias_regularizer": keras.regularizers.L1(1.0),
        "bias_constraint": "non_neg",
    }
    for name in ("multi_head", "bahdanau", "pooling", "luong", "location", "coverage"):
        layer = LAYERS[name](**(options if name == "luong" else biased))
        layer = type(layer).from_config(layer.get_config())
        apply(layer, *(x[:, :1] for x in batch()))  # one step, which has no coverage loss
        assert sum(layer.losses) == layer.count_params()
        assert all(isinstance(w.constraint, keras.constraints.NonNeg) for w in layer.weights)


@pytest.mark.parametrize(
    "name", [name for name in LAYERS if not name.startswith(("dot", "drop", "sin"))]
)
@pytest.mark.parametrize("when", ["at first", "later"])
def test_a_frozen_layer_stays_frozen_until_it_is_thawed(name, when, tmp_path):
    layer = LAYERS[name]()
    if when == "at first" and ("positions" in name or "block" in name):
        layer = LAYERS[name](trainable=False)  # a saved part has its own flag, as it may be shared
    elif when == "at first":
        layer = type(layer).from_config({**layer.get_config(), "trainable": False})
    model = model_of(layer)
    if when == "later":
        layer.trainable = False
    model.save(tmp_path / "model.keras")
    for version in (model, keras.saving.load_model(tmp_path / "model.keras")):
        assert version.trainable_weights == []
        version.layers[-1].trainable = True
        assert len(version.trainable_weights) == len(version.weights) > 0


# Saving. One model holds every layer, so that few new processes are needed.

ONE_OF_EACH_KIND = {"multi_head_positions_tiled", "latent", "rnn", "coverage", "linear", "pooling"}
ONE_OF_EACH_KIND |= {"block_decoder", "sinusoids", "learned"}
WRAPPER = """
import keras

@keras.saving.register_keras_serializable(package="user")
class Block(keras.layers.Layer):
    def __init__(self, **kwargs):
        import keras_attention as ka

        super().__init__(**kwargs)
        self.attention = ka.MultiHeadAttention(2, 3, scale="learned")
        self.decoder = ka.AttentionRNN(keras.layers.GRUCell(3), ka.BahdanauAttention(4))
        self.pool = ka.AttentionPooling()

    def call(self, x):
        return self.pool(self.decoder(self.attention(x, x), x))
"""
CHECK = """
import numpy as np
data = np.load(sys.argv[1] + "/data.npz")
outputs = run([data["arr_0"], data["arr_1"]])
assert len(outputs) == len(data.files) - 2
for i, output in enumerate(outputs):
    np.testing.assert_allclose(output, data[f"arr_{i + 2}"], atol=1e-5, rtol=1e-4)
"""


@pytest.mark.processes
@pytest.mark.parametrize(
    "names",
    [
        ONE_OF_EACH_KIND,
        pytest.param({*LAYERS} - {"custom", *ONE_OF_EACH_KIND}, marks=pytest.mark.further),
    ],
    ids=["one of each kind", "the others"],
)
def test_saved_models_load_in_new_processes_and_take_other_shapes(names, tmp_path):
    inputs = [keras.Input((None, WIDTH)) for _ in range(2)]
    nested = [model_of(make(dropout=0.1)) for name, make in LAYERS.items() if name in names]
    model = randomize(keras.Model(inputs, [inner(inputs) for inner in nested]))
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "saved_model", verbose=False)
    np.savez(tmp_path / "data.npz", *batch(4, 2, 9), *model(batch(4, 2, 9)))

    load = (
        "import keras, keras_attention\nrun = keras.saving.load_model(sys.argv[1] + '/model.keras')"
    )
    run_python(
        tmp_path, code=load + CHECK, blocked=["tensorflow_text", "matplotlib", "sentencepiece"]
    )
    load = "import tensorflow as tf\nm = tf.saved_model.load(sys.argv[1] + '/saved_model')\n"
    load += "run = m.serve"
    run_python(tmp_path, code=load + CHECK, blocked=["keras_attention"])
    assert b"_XlaMustCompile" not in (tmp_path / "saved_model/saved_model.pb").read_bytes()


@pytest.mark.processes
def test_layers_inside_a_user_s_own_layer_load_in_a_new_process(tmp_path):
    user = {}
    exec(WRAPPER, user)
    inputs = [keras.Input((None, WIDTH)) for _ in range(2)]
    block = user["Block"]()
    model = randomize(keras.Model(inputs, [block(x) for x in inputs]))
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", *batch(), *model(batch()))
    load = "run = keras.saving.load_model(sys.argv[1] + '/model.keras')"
    run_python(tmp_path, code=WRAPPER + load + CHECK)
