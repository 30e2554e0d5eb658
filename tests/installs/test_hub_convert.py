"""`convert` on keras-hub's families. `make colab` runs these."""

import inspect

import keras
import keras_hub
import numpy as np
import pytest
import tensorflow as tf
from keras_hub.src.models.llama.llama_attention import LlamaAttention

import keras_attention as ka
from keras_attention._convert.hub import OnOurKernels
from tests.helpers import assert_close, normal, randomize, with_gradients
from tests.installs.families import FAMILIES, GROUPED_HEADS, SIZES, padded_batch

CONVERTED = [name for name in FAMILIES if name != "T5"]
TASKS = [name for name in CONVERTED if name != "Whisper"]


def attention_layers(model):
    return [x for x in model._flatten_layers() if "Attention" in type(x).__name__]


def on_our_kernels(model):
    """BART's encoder has Keras's own layer, which becomes ours."""
    return {isinstance(x, OnOurKernels | ka.MultiHeadAttention) for x in attention_layers(model)}


def backbone_of(model):
    return getattr(model, "backbone", model)


def outputs_and_gradients(model, batch):
    def outputs():
        return tf.concat([tf.reshape(x, [-1]) for x in tf.nest.flatten(model(batch))], 0)

    return with_gradients(outputs, [], model.trainable_weights)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in CONVERTED),
        ("GPT-2", {"dropout": 0.1}),  # with which Keras gives an empty row zeros, and not the mean
        ("Qwen", {"use_sliding_window_attention": True, "sliding_window_size": 2}),
        ("Gemma", {"query_head_dim_normalize": False, "attention_logit_soft_cap": None}),
    ],
    ids=str,
)
def test_outputs_and_gradients_stay_on_the_tiled_path(name, options, small_tiles):
    original = FAMILIES[name](**options)
    model, batch = ka.convert(original, "tiled"), padded_batch(original)
    assert (on_our_kernels(model), on_our_kernels(original)) == ({True}, {False})
    for key in batch.keys() - {"encoder_features"}:  # one row is padded on the left
        batch[key] = np.concatenate([batch[key][:2], batch[key][2:, ::-1]])
    small_tiles.clear()
    assert_close(outputs_and_gradients(model, batch), outputs_and_gradients(original, batch), 1e-4)
    assert len(small_tiles) == len(attention_layers(model))


@pytest.mark.parametrize(
    ("name", "compiled"), [*((name, False) for name in TASKS), ("Gemma", True)], ids=str
)
def test_generate_gives_the_same_text_from_the_copy_s_own_weights(name, compiled, monkeypatch):
    original = FAMILIES[name]()
    original.compile(sampler="greedy", run_eagerly=not compiled)
    batch = {key: x[1:] for key, x in padded_batch(original).items()}
    expected = original.generate(batch, stop_token_ids=None)
    model = ka.convert(original)
    for weight in original.weights:
        weight.assign(weight * np.nan)
    if not compiled:
        model.compile(sampler="greedy", run_eagerly=True)
    queries = []

    def counted(query, *args, **kwargs):
        queries.append(query.shape[1])
        return ka.ops.dot_product_attention(query, *args, **kwargs)

    monkeypatch.setattr("keras_attention._convert.hub.dot_product_attention", counted)
    assert_close(model.generate(batch, stop_token_ids=None), expected, 0)
    assert 1 in queries


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["GPT-2", "Llama", "Gemma"])
def test_lora_before_or_after_and_its_files(name, tmp_path):
    original, plain = FAMILIES[name](), FAMILIES[name]()
    after, batch = ka.convert(original), padded_batch(original)
    for model in (original, after):
        model.backbone.enable_lora(2)
        randomize(model)
    before = ka.convert(original)
    expected = outputs_and_gradients(original, batch)
    for model in (before, after):
        assert {x.name for x in model.trainable_weights} >= {"lora_kernel_a", "lora_kernel_b"}
        assert_close(outputs_and_gradients(model, batch), expected)
    before.backbone.save_lora_weights(path := str(tmp_path / "a.lora.h5"))
    plain.backbone.load_lora_weights(path)
    pairs = zip(plain.trainable_weights, before.trainable_weights, strict=True)
    assert all(np.array_equal(a, b) for a, b in pairs if "lora" in a.name)


@pytest.mark.filterwarnings("ignore:Layer .* does not have a `quantize` method")
@pytest.mark.parametrize("name", ["GPT-2", "Llama"])
def test_quantization_before_or_after(name):
    original = FAMILIES[name]()
    after, batch = ka.convert(original), padded_batch(original)
    for model in (original, after):
        model.quantize("int8")
    for model in (after, ka.convert(original)):
        assert on_our_kernels(model) == {True}
        assert [x.dtype for x in model.weights] == [x.dtype for x in original.weights]
        assert_close(model(batch), original(batch), 1e-4)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", CONVERTED)
def test_files_and_presets_load_as_keras_hub_s_own_model(name, tmp_path):
    original = backbone_of(FAMILIES[name](num_layers=1))
    model, batch = ka.convert(original), padded_batch(original)
    model.weights[-1].assign(model.weights[-1] + 1)
    expected = model(batch)
    model.save(tmp_path / "a.keras")
    model.save_to_preset(preset := str(tmp_path / "preset"))
    model.save_weights(tmp_path / "a.weights.h5")
    original.load_weights(tmp_path / "a.weights.h5")
    from_file = keras.saving.load_model(tmp_path / "a.keras")
    for loaded in (original, from_file, keras_hub.models.Backbone.from_preset(preset)):
        assert on_our_kernels(loaded) == {False}
        assert_close(loaded(batch), expected)
    randomize(model).load_weights(f"{preset}/model.weights.h5")
    assert_close(model(batch), expected, 0)


@pytest.mark.further
def test_a_task_with_its_tokenizer_trains_generates_and_saves(tmp_path):
    tokens = ["!", "a", "b", "Ġ", "Ġa", "Ġb", "ab", "ba", "c", "d", "<|endoftext|>"]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    tokenizer = keras_hub.models.GPT2Tokenizer(vocabulary, ["Ġ a", "Ġ b", "a b", "b a"])
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=8)
    original = keras_hub.models.GPT2CausalLM(FAMILIES["GPT-2"](num_layers=1).backbone, preprocessor)
    model = ka.convert(original)
    for task in (original, model):
        task.compile(keras.optimizers.SGD(0.1), sampler="greedy", jit_compile=False)
        task.fit(["ab a b", "c d"], batch_size=2, verbose=0, shuffle=False)
    assert_close(model.get_weights(), original.get_weights())
    model.save_to_preset(preset := str(tmp_path / "preset"))
    loaded = keras_hub.models.CausalLM.from_preset(preset)
    for task in (model, loaded):
        task.compile(sampler="greedy", run_eagerly=True)
    assert loaded.generate("ab", 6) == model.generate("ab", 6) != "ab"


def test_a_layer_in_a_functional_model_loads_and_reads_a_memory_of_batch_1(tmp_path):
    inputs = [keras.Input((None, 8)), keras.Input((None, 5))]
    layer = keras_hub.layers.CachedMultiHeadAttention(2, 3, dropout=0.1)
    original = randomize(keras.Model(inputs, layer(*inputs)))
    model, batch = ka.convert(original), [normal(3, 4, 8), normal(1, 7, 5)]
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert type(loaded.layers[-1]) is type(layer)
    assert_close([model(batch), loaded(batch)], [original(batch)] * 2)


@pytest.mark.parametrize("name", ["GPT-2", "Gemma", "Llama"])
def test_dropout_has_the_original_s_mean_and_spread(name):
    original = attention_layers(FAMILIES[name](num_layers=1, dropout=0.3))[0]
    x, mask = np.tile(normal(1, 3, 16), (4000, 1, 1)), np.ones((4000, 3, 3), "int32")
    inputs = [x, x] if name == "GPT-2" else [x]
    layers = original, ka.convert(original)
    theirs, ours = (np.array(f(*inputs, attention_mask=mask, training=True)) for f in layers)
    spread = theirs.std(axis=0)
    assert np.abs(ours.std(axis=0) / spread - 1).max() < 0.1
    assert np.abs((ours - theirs).mean(axis=0) / spread).max() < 0.1


@pytest.mark.parametrize("dtype", ["bfloat16", "mixed_float16"])
@pytest.mark.parametrize("name", ["GPT-2", "Llama", "Gemma"])
def test_half_precision_passes_the_probe(name, dtype):
    original = FAMILIES[name](num_layers=1, dtype=dtype).backbone
    model, batch = ka.convert(original), padded_batch(original)
    assert model(batch).dtype == original(batch).dtype
    assert_close(model(batch), original(batch), 0.05)


def test_a_layer_that_differs_on_the_probe_stays_and_is_named():
    original = FAMILIES["Llama"]()
    odd = original.backbone.transformer_layers[1]._self_attention_layer
    odd._softmax.axis = -2
    with pytest.warns(UserWarning, match="left 'transformer_layer_1/self_attention' .* probe"):
        model = ka.convert(original)
    blocks = model.backbone.transformer_layers
    assert [on_our_kernels(block) for block in blocks] == [{True}, {False}]
    assert_close(model(padded_batch(model)), original(padded_batch(model)))


def test_a_converted_layer_still_returns_its_weights():
    layer, x = keras_hub.layers.CachedMultiHeadAttention(2, 3), normal(2, 4, 8)
    if "return_attention_scores" not in inspect.signature(layer.call).parameters:
        pytest.skip("This keras-hub's layer returns no weights.")
    layer(x, x)
    found, expected = (f(x, x, return_attention_scores=True) for f in (ka.convert(layer), layer))
    assert found[1].shape == (2, 2, 4, 4)
    assert_close(found, expected)


def with_an_offset(self, query, key, value, attention_mask=None, offset=0):
    return value


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("_compute_attention", with_an_offset, r"takes \['offset'\]"),
        ("call", lambda self, x, attention_mask=None: x, "runs `_compute_attention` 0 times"),
        ("_inv_norm_factor", property(lambda x: x.renamed, lambda *_: None), "no attribute"),
    ],
    ids=["a new argument", "a method that is no longer called", "a renamed attribute"],
)
def test_a_keras_hub_that_has_changed_the_class_gets_an_error(name, change, cause, monkeypatch):
    layer = LlamaAttention(2, 1)
    layer(normal(2, 3, 8))
    monkeypatch.setattr(LlamaAttention, name, change, raising=False)
    with pytest.raises(RuntimeError, match=f"LlamaAttention of this keras-hub.*{cause}.*Upgrade"):
        ka.convert(layer)


def test_a_subclass_that_computes_by_itself_and_a_layer_on_a_grid_stay():
    class Sharp(LlamaAttention):
        def _masked_softmax(self, scores, mask=None):
            return super()._masked_softmax(scores * (3 if scores.shape[-1] > 99 else 1), mask)

    sharp, grid = Sharp(2, 1), keras_hub.layers.CachedMultiHeadAttention(2, 3)
    sharp(normal(2, 3, 8))
    grid(normal(2, 3, 4, 8), normal(2, 3, 4, 8))
    for layer, reason in ((sharp, "a Sharp with a `_masked_softmax` of its own"), (grid, "a grid")):
        with pytest.warns(UserWarning, match=f"converted nothing.*{reason}"):
            assert type(ka.convert(layer)) is type(layer)


@pytest.mark.filterwarnings("ignore:Layer .*T5MultiHeadAttention.* was passed an input")
def test_t5_and_other_families_are_left_with_one_warning_that_names_the_class():
    phi3 = keras_hub.models.Phi3Backbone(**SIZES, **GROUPED_HEADS)
    for model, named in ((FAMILIES["T5"](), "T5MultiHeadAttention.* 5"), (phi3, "Phi3Att.* 1")):
        with pytest.warns(UserWarning, match=f"converted nothing.*class {named} more") as caught:
            ka.convert(model)
        assert len([x for x in caught if "convert" in str(x.message)]) == 1


def test_a_converted_model_converts_again_and_exports(tmp_path):
    original = FAMILIES["Llama"](num_layers=1).backbone
    model, batch = ka.convert(ka.convert(original)), padded_batch(original)
    assert on_our_kernels(model) == {True}
    model.export(tmp_path / "saved", verbose=False)
    saved = tf.saved_model.load(tmp_path / "saved")
    assert_close(saved.serve(batch), original(batch))
