"""LiteRT, with built-in operations alone, and ONNX: in their own interpreters."""

import contextlib

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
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


@every_runtime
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
        return run_page(ROOT / "docs/runtimes.md")


@pytest.mark.parametrize(
    "name", ["multi_head", "multi_head_options", "dot_tiled", "bahdanau", "bahdanau_tiled"]
)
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


@pytest.mark.parametrize(
    ("make", "beams"), [(lambda: decoding.ours(implementation="plain"), 1), (decoding.keras_io, 2)]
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
