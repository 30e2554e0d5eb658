"""LiteRT, with built-in operations alone, and ONNX: in their own interpreters."""

import contextlib
from unittest import mock

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tf2onnx.convert
from ai_edge_litert.interpreter import Interpreter

import keras_attention as ka
from tests.generation import models as decoding
from tests.helpers import (
    QUERY_KEY_LAYERS,
    ROOT,
    WIDTH,
    assert_close,
    normal,
    padding,
    randomize,
    run_page,
)
from tests.released import models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the converters' own


def litert(model, folder):
    model.export(folder / "saved_model", verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved_model"))
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    run = Interpreter(model_content=converter.convert()).get_signature_runner("serving_default")

    def outputs(query, value):
        named = run(query=query, value=value)
        return [named[f"output_{i}"] for i in range(len(named))]

    return outputs


def onnx(model, folder):
    # Keras exports only a model that has been called.
    model(models.inputs(3, *(x.shape[1] or 7 for x in model.inputs)))
    model.export(folder / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return lambda query, value: session.run(None, {"query": query, "value": value})


every_runtime = pytest.mark.parametrize("convert", [litert, onnx])


def assert_agree(model, run, *shapes):
    for shape in shapes:
        inputs = models.inputs(*shape)
        assert_close(run(*inputs), model(inputs), 1e-4)


@every_runtime
@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", models.LAYERS)
def test_every_layer_with_its_masks(name, convert, tmp_path):
    model = randomize(models.build(models.LAYERS[name](), None, 5, 7))
    assert_agree(model, convert(model, tmp_path), (3, 5, 7), (2, 5, 7))


@every_runtime
def test_unknown_lengths_named_masks_over_nan_and_a_bias_of_minus_infinity(convert, tmp_path):
    query, value = (keras.Input((None, models.WIDTH), name=name) for name in ("query", "value"))
    mask, bias = value[:, :, 1] > -5, query[:, :, :1]
    rnn = models.LAYERS["rnn"]()
    outputs = [
        *ka.BahdanauAttention(3)(
            query[:, :, 1:],
            value,
            value_mask=mask,
            attention_bias=bias,
            return_attention_scores=True,
        ),
        *rnn(query[:, :, 1:], value, memory_mask=mask, return_attention_scores=True),
    ]
    model = randomize(keras.Model([query, value], outputs))
    run = convert(model, tmp_path)
    for shape in ((3, 5, 7), (2, 4, 9)):
        inputs = models.inputs(*shape)
        inputs[0][1, 2, 0], inputs[1][0, 2] = -np.inf, np.nan
        assert_close(run(*inputs), model(inputs), 1e-4)


@pytest.mark.parametrize("convert", [litert, pytest.param(onnx, marks=pytest.mark.further)])
def test_the_choice_of_the_tiled_path_at_run_time(convert, tmp_path, small_budget):
    query, value = (keras.Input((None, models.WIDTH), name=name) for name in ("query", "value"))
    real = keras.ops.any(query != 0, axis=-1)
    output = ka.ScaledDotProductAttention()(query, value, query_mask=real, use_causal_mask=True)
    model = keras.Model([query, value], output)
    assert_agree(model, convert(model, tmp_path), (3, 5, 7), (3, 301, 599))


@every_runtime
def test_linear_attention_and_positions_over_packed_documents_of_unknown_length(
    convert, tmp_path, small_chunks
):
    query, value = (keras.Input((None, models.WIDTH), name=name) for name in ("query", "value"))
    real = value[:, :, 1] > -5
    ids, at = (keras.ops.cast(x, "int32") for x in (query[:, :, 0] > 0.5, 9 * query[:, :, :2]))
    rotary = ka.Rotary(9.0, sections=(1, 1))
    outputs = [
        ka.LinearAttention(2, 3)(value, mask=real, segment_ids=ids),
        ka.SinusoidalPositions()(value, mask=real, segment_ids=ids),
        ka.LearnedPositions(13)(value, mask=real),
        ka.TransformerBlock(ka.MultiHeadAttention(2, implementation="plain"))(
            value, mask=real, segment_ids=ids
        ),
        ka.LinearAttention(2, 3, decay="channel")(value, mask=real),
        ka.MultiHeadAttention(2, 4, rotary=rotary, implementation="plain")(
            query, query, positions=at
        ),
    ]
    model = randomize(keras.Model([query, value], outputs))
    run = convert(model, tmp_path)
    for shape in ((3, 7, 7), (2, 13, 13)):
        inputs = models.inputs(*shape)
        inputs[1][0, 2] = np.nan
        assert_close(run(*inputs), model(inputs), 1e-4)


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("recipes")):
        return run_page(ROOT / "docs/saving.md")


IN_INT8 = {
    "rotary": lambda: ka.MultiHeadAttention(2, 4, rotary_base=99.0, position_bias=ka.ALiBi(2)),
    "bahdanau": lambda: ka.BahdanauAttention(13),
    "block": lambda: ka.TransformerBlock(ka.MultiHeadAttention(2, 4)),
}


@pytest.mark.parametrize("name", IN_INT8)
def test_full_int8_is_nearly_as_close_with_masks_as_without(name, tmp_path):
    data, x = normal(30, 1, 12, WIDTH), keras.Input((12, WIDTH), 1, name="x")
    data[::2, :, 8:], layer = 0, IN_INT8[name]()

    def error(y, **options):
        y = ka.SinusoidalPositions()(y) if "block" in name else y
        model = keras.Model(x, layer(y, **options))
        model.export(tmp_path, verbose=False)
        converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path))
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([batch] for batch in data)
        small = Interpreter(model_content=converter.convert())
        tensors = small.get_tensor_details()
        assert any(x["dtype"] == np.int8 and "Softmax" in x["name"] for x in tensors)
        run = small.get_signature_runner("serving_default")
        pairs = [(run(x=batch)["output_0"][:, :8], model(batch)[:, :8]) for batch in data[:6]]
        return np.mean([np.abs(a - b).mean() / np.abs(b).mean() for a, b in pairs])

    causal = {} if "block" in name else {"use_causal_mask": True}
    masked, unmasked = error(keras.layers.Masking()(x), **causal), error(x)
    assert masked < min(0.06, 2 * unmasked)


@pytest.mark.parametrize("name", ["multi_head_options", "dot_tiled", "bahdanau_tiled"])
def test_the_int8_recipe_is_as_close_with_masks_as_without(name, recipes, tmp_path):
    data, x = normal(30, 1, 12, WIDTH), keras.Input((12, WIDTH), 1, name="x")
    layer = QUERY_KEY_LAYERS[name]()

    def error(**masks):
        model = keras.Model(x, layer(x, x, **masks))
        model.export(tmp_path, verbose=False)
        small = recipes["quantize"](str(tmp_path), lambda: ([batch] for batch in data))
        run = Interpreter(model_content=small).get_signature_runner("serving_default")
        pairs = [(run(x=batch)["output_0"], model(batch)) for batch in data[:5]]
        return np.mean([np.abs(a - b).mean() / np.abs(b).mean() for a, b in pairs])

    bias = np.where(np.arange(12) == 3, -np.inf, 0).astype("float32")[None, None, None]
    masked = error(use_causal_mask=True, value_mask=padding([9], 12), attention_bias=bias)
    assert masked < min(0.06, 1.5 * error())


def test_the_int8_recipe_keeps_the_small_weights_of_a_long_padded_text(recipes, tmp_path):
    ids = keras.Input((100,), 1, dtype="int32", name="ids")
    x = keras.layers.Embedding(50, 16, mask_zero=True)(ids)
    model = keras.Model(ids, ka.MultiHeadAttention(2)(x))
    data = np.random.default_rng(0).integers(1, 50, (10, 1, 100), "int32")
    data[::2, :, 50:] = 0
    model.export(tmp_path, verbose=False)
    small = recipes["quantize"](str(tmp_path), lambda: ([batch] for batch in data))
    run = Interpreter(model_content=small).get_signature_runner("serving_default")
    found, expected = run(ids=data[1])["output_0"], model(data[1])
    assert np.abs(found - expected).mean() < 0.04 * np.abs(expected).mean()


def lstm_translator():
    source, target = decoding.ids("source"), decoding.ids("target")
    both_ways = keras.layers.Bidirectional(keras.layers.LSTM(3, return_sequences=True))
    memory = both_ways(decoding.embed(source, mask_zero=True))
    rnn = ka.AttentionRNN(keras.layers.LSTMCell(4), ka.BahdanauAttention(4))
    x = keras.layers.LSTM(4, return_sequences=True)(rnn(decoding.embed(target), memory))
    return decoding.finish([source, target], x)


@pytest.mark.parametrize(
    ("make", "beams"),
    [
        (lambda: decoding.ours(implementation="plain"), 1),
        (decoding.keras_io, 2),
        (lstm_translator, 1),
    ],
)
def test_a_generator_s_export_in_litert(make, beams, tmp_path):
    model = decoding.sharp(make())
    generator = ka.Generator(model, 9, pad_id=0, beam_size=beams)
    generator.export(tmp_path, max_new_tokens=6)
    converted = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    run = Interpreter(model_content=converted).get_signature_runner("serving_default")
    for prompts in ([[1, 5, 3], [0, 1, 4]], [[1]]):
        inputs = {x.name: np.array(prompts, "int32") for x in model.inputs}
        found, expected = run(**inputs), generator(inputs, 6)
        assert_close([found[name] for name in expected._fields], [*expected], 1e-4)


def test_a_seeded_sampler_s_export_draws_the_same_series_in_litert(tmp_path):
    generator = ka.Generator(tied_model(), None, pad_id=0, temperature=9.0, seed=3)
    generator.export(tmp_path, max_new_tokens=6)
    run, ids = litert_of(tmp_path).get_signature_runner(), np.array([[3, 4]], "int32")
    found = [run(ids=ids)["ids"] for _ in range(2)]
    assert_close(found, [generator(ids, 6).ids for _ in range(2)])
    assert np.any(found[0] != found[1])


def litert_of(folder, *optimizations):
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder))
    converter.optimizations = [*optimizations]
    return Interpreter(model_content=converter.convert())


def onnx_of(folder, signature):
    """As `python -m tf2onnx.convert --saved-model` does it."""
    flags = ["--saved-model", folder, "--signature_def", signature, "--output", folder / "x.onnx"]
    with mock.patch("sys.argv", ["tf2onnx", *map(str, flags)]):
        tf2onnx.convert.main()
    session = onnxruntime.InferenceSession(folder / "x.onnx")
    names = [x.name for x in session.get_outputs()]
    return lambda **inputs: dict(zip(names, session.run(None, inputs), strict=True))


@pytest.mark.parametrize(("runtime", "steps"), [("litert", None), ("onnx", 1), ("onnx", None)])
def test_a_stepper_s_export(runtime, steps, tmp_path):
    model, x = decoding.signal_model(), normal(2, 9, 3)
    if (runtime, steps) == ("onnx", None):  # its loop over a chunk, without the slow rest
        model = keras.Model(
            signal := model.input, keras.layers.GRU(2, return_sequences=True)(signal)
        )
    ka.Stepper(model).export(tmp_path, max_length=4, steps=steps)
    if runtime == "litert":
        init_cache, step = map(litert_of(tmp_path).get_signature_runner, ("init_cache", "step"))
    else:
        init_cache, step = (onnx_of(tmp_path, name) for name in ("init_cache", "step"))
    cache, outputs = init_cache(batch_size=np.array(2, "int32")), []
    for chunk in np.split(x, 9 if steps else [1, 7], axis=1):
        result = step(signal=chunk, **cache)
        cache = {name: result[f"next_{name}"] for name in cache}
        outputs.append(result["output_0"])
    assert_close(np.hstack(outputs), model(x), 1e-4)


def tied_model():
    words, ids = keras.layers.ReversibleEmbedding(4000, 64), decoding.ids("ids")
    return randomize(keras.Model(ids, words(keras.layers.Dense(64)(words(ids)), reverse=True)))


def test_an_input_named_ids_in_onnx_and_a_tied_table_that_stays_int8_in_litert(tmp_path):
    generator, ids = ka.Generator(tied_model(), None, pad_id=0), np.array([[3, 4]], "int32")
    generator.export(tmp_path, max_new_tokens=3)
    expected = generator(ids, 3)
    assert_close(onnx_of(tmp_path, "serving_default")(input_ids=ids)["ids"], expected.ids)
    small = litert_of(tmp_path, tf.lite.Optimize.DEFAULT)
    tensors = [x for i in range(small.num_subgraphs()) for x in small.get_tensor_details(i)]
    assert {x["dtype"] for x in tensors if x["shape"].prod() == 4000 * 64} == {np.int8}
    found = small.get_signature_runner("serving_default")(ids=ids[:, :1])
    assert found["ids"][0, 0] == generator(ids[:, :1], 1).ids[0, 0]


def test_a_model_that_keras_has_quantized_steps_in_litert(tmp_path):
    (model := tied_model()).quantize("int8")
    ka.Stepper(model).export(tmp_path, max_length=4, batch_size=1)
    small, ids = litert_of(tmp_path, tf.lite.Optimize.DEFAULT), np.array([[3, 4]], "int32")
    cache = small.get_signature_runner("init_cache")()
    found = small.get_signature_runner("step")(ids=ids, **cache)["output_0"]
    assert np.abs(found - model(ids)).max() < 0.03 * np.abs(model(ids)).max()
    tensors = [x for i in range(small.num_subgraphs()) for x in small.get_tensor_details(i)]
    assert {x["dtype"] for x in tensors if x["shape"].prod() == 4000 * 64} == {np.int8}
