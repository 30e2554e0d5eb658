"""`Generator` against its definition: the whole model again for every token, on each row alone."""

import concurrent.futures
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_attention as ka
from tests.generation import models
from tests.generation.models import (
    AGAIN,
    CACHE,
    ONCE,
    PROMPTS,
    RECENT,
    SOURCE,
    STATE,
    VOCABULARY,
    WIDTH,
    assert_same,
    by_definition,
    sharp,
    summary,
)
from tests.helpers import assert_close, in_mode, normal, randomize, run_python

BLOCK = {"own": CACHE, "encoder": ONCE, "places": ONCE, "head": "at each step"}
CASES = {
    "ours": (models.ours, PROMPTS, None, {"first": CACHE, "second": CACHE}),
    "keras.io": (models.keras_io, [SOURCE, PROMPTS], 1, BLOCK),
    "fixed length": (lambda: models.keras_io(12), [np.tile(SOURCE, 3)[:, :12], PROMPTS], 1, BLOCK),
    "converted": (lambda: ka.convert(models.keras_io()), [SOURCE, PROMPTS], 1, BLOCK),
    "recurrent": (models.recurrent, [SOURCE, PROMPTS], 1, {"gru": STATE, "lstm": STATE}),
    "captioner": (
        models.captioner,
        {"words": PROMPTS, "image": normal(3, 4, 4, 3)},
        "words",
        {
            "convolution": ONCE,
            "rnn": f"{STATE}, from a prepared memory",
            "luong": "from a prepared memory",
        },
    ),
    "stateful": (
        models.stateful,
        [SOURCE, PROMPTS],
        1,
        dict.fromkeys(["rnn", "alone"], f"{STATE}, from a prepared memory"),
    ),
    "convolutional": (models.convolutional, PROMPTS, None, {"causal": RECENT}),
    "subclassed": (models.subclassed, PROMPTS, None, {"own": CACHE}),
}


def assert_cached(generator, ways):
    found, ran_again = summary(generator)
    assert {name: found[name] for name in ways} == ways
    assert AGAIN not in found.values()
    assert not ran_again


@pytest.mark.parametrize("name", [name for name in CASES if name != "stateful"])  # which has beams
def test_it_gives_the_whole_model_s_text_and_caches_what_it_can(name):
    make, inputs, key, ways = CASES[name]
    model = sharp(make())
    generator = ka.Generator(model, end_id=9, pad_id=0, target=key)
    assert_same(generator(inputs, max_new_tokens=6), by_definition(model, inputs, key, 6, 9))
    assert_cached(generator, ways)


@pytest.mark.parametrize(("mode", "name"), [("xla", "keras.io"), ("graph", "stateful")])
def test_beams_in_a_caller_s_graph_are_those_of_beam_search_on_the_whole_model(mode, name):
    model, options = sharp(CASES[name][0]()), {"beam_size": 3, "length_penalty": 1.0}
    generator = ka.Generator(model, end_id=(9, 4), pad_id=0, **options)
    signature = [tf.TensorSpec((None, None), "int32")] * 2
    result = in_mode(mode, lambda *inputs: generator(inputs, 5), signature)(SOURCE, PROMPTS)
    assert_cached(generator, CASES[name][3])
    whole = tf.function(model, autograph=False, reduce_retracing=True)
    for i, prompt in enumerate(map(np.trim_zeros, PROMPTS)):

        def step(ids, state, source):
            tokens, at = state
            tokens = tf.where(tf.range(9) == at[:, None], ids[:, None], tokens)
            output = whole([source, tokens])[:, at[0]]
            return tf.math.log(output) if name == "keras.io" else output, (tokens, at + 1)

        state = np.pad(prompt, (0, 9 - len(prompt)))[None], np.array([len(prompt) - 1], "int32")
        found = ka.beam_search(
            step, state, prompt[-1:], (9, 4), 5, constants=SOURCE[i : i + 1], **options
        )
        assert_close([x[i] for x in result], [x[0, 0] for x in found], 1e-4)


def test_it_follows_weights_that_start_at_zero_and_change_later_and_changes_none():
    x = models.embed(tokens := models.ids())
    mixing = layers.Conv1D(WIDTH, 2, padding="causal", kernel_initializer="zeros", name="mixing")
    model = models.finish(tokens, layers.BatchNormalization()(x + mixing(x)))
    generator = ka.Generator(model, None, pad_id=0)
    generator(PROMPTS, 3)
    weights = sharp(model).get_weights()
    assert_same(generator(PROMPTS, 5), by_definition(model, PROMPTS, None, 5))
    assert summary(generator) == ({**summary(generator)[0], "mixing": RECENT}, False)
    assert_close(model.get_weights(), weights, 0)


@pytest.mark.filterwarnings("ignore:.*quantiz:UserWarning")
def test_a_reloaded_model_with_lora_and_then_quantized(tmp_path):
    sharp(models.ours(sliding_window=3)).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    generator = ka.Generator(model, None, pad_id=0)
    for change in (
        lambda: randomize(model.get_layer("first").key_dense.enable_lora(2) or model),
        lambda: model.get_layer("second").value_dense.quantize("int8"),
    ):
        change()
        assert_same(generator(PROMPTS, 5), by_definition(model, PROMPTS, None, 5))
        assert summary(generator)[0]["second"] == CACHE


@pytest.mark.parametrize("name", ["subclassed", "recurrent"])
def test_it_does_not_compile_again_for_other_lengths(name):
    make, inputs, *_ = CASES[name]
    model, calls = make(), []
    generator, call = ka.Generator(model, None, pad_id=0), model.layers[-1].call
    generator(inputs, 2)
    model.layers[-1].call = lambda *args, **kwargs: calls.append(1) or call(*args, **kwargs)
    for length in (1, 2, 3):
        shorter = tf.nest.map_structure(lambda x, n=length: x[:, :n] + 1, inputs)
        assert generator(shorter, 3 * length).ids.shape == (3, 3 * length)
    assert not calls


@pytest.mark.usefixtures("uncompiled")
def test_bad_input_is_refused_with_its_cause():
    model = models.subclassed()
    generator = ka.Generator(model, None, pad_id=0)
    for call, message in (
        (lambda: generator(PROMPTS, 22), "has 24 positions"),
        (lambda: generator(0 * PROMPTS, 2), "prompt is empty"),
        (lambda: generator(PROMPTS[:, :0], 2), "prompt is empty"),
        (lambda: generator(PROMPTS + 4, 2), "outside the model's vocabulary, 0 to 10"),
        (lambda: generator(PROMPTS[0], 2), "must have the shape"),
        (lambda: generator([[1, 2], [3]], 2), "pad prompts"),
        (lambda: generator(PROMPTS, 0), "`max_new_tokens` must"),
        (lambda: ka.Generator(model, 2, beam_size=2, temperature=1.0), "samples"),
        (lambda: ka.Generator(model, 2, top_k=3), "`temperature` must be above 0"),
        (lambda: ka.Generator(models.convolutional(), end_id=11), "vocabulary's size, 11"),
        (lambda: ka.Generator(models.recurrent(), 2, target="text"), "one of the inputs"),
        (lambda: ka.Generator(models.captioner(), 2), "name the input of the tokens"),
        (lambda: ka.Generator(models.recurrent(), 2, target=0), "reads later|one output|failed"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert generator(PROMPTS, 21).lengths.numpy().tolist() == [21] * 3


def test_the_rules_equal_their_definitions():
    def change(logits, text):
        seen = list({*text})
        logits[seen] *= np.where(logits[seen] < 0, 1.7, 1 / 1.7)
        pairs = list(zip(text, text[1:], strict=False))  # noqa: RUF007
        logits[[6, *(after for before, after in pairs if before == text[-1])]] = -np.inf
        return logits

    model = sharp(models.convolutional())
    rules = {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "suppress_ids": [6]}
    result = ka.Generator(model, None, pad_id=0, **rules)(PROMPTS, 12)
    assert_same(result, by_definition(model, PROMPTS, None, 12, change=change))


@pytest.mark.usefixtures("uncompiled")
def test_a_seed_gives_a_series_of_texts_that_end_no_sooner_than_asked():
    model = sharp(models.convolutional())
    first, second = (
        ka.Generator(model, range(9), pad_id=0, temperature=9.0, min_new_tokens=8, seed=1)
        for _ in range(2)
    )
    texts = [x(PROMPTS, 12) for x in (first, second, first)]
    assert_close(texts[0], texts[1], 0)
    assert np.any(texts[0].ids != texts[2].ids)
    assert np.all(texts[0].ids[:, :8] >= 9)
    assert np.all(texts[0].lengths < 13)


@pytest.mark.processes
def test_the_export_takes_any_batch_and_lengths_without_this_package(tmp_path):
    model = sharp(models.keras_io())
    generator = ka.Generator(model, 9, pad_id=0, beam_size=2)
    generator.export(tmp_path / "saved", max_new_tokens=6)
    np.savez(tmp_path / "data.npz", SOURCE, PROMPTS, *generator([SOURCE, PROMPTS], 6))
    code = """
import numpy as np, tensorflow as tf
source, target, *expected = np.load("data.npz").values()
saved = tf.saved_model.load("saved")
serve = saved.signatures["serving_default"]
for rows, width in ((slice(3), 4), (slice(2, 3), 1)):
    found = serve(source=source[rows], target=target[rows, :width])
    for name, x in zip(("ids", "lengths", "scores"), expected):
        np.testing.assert_allclose(found[name], x[rows], atol=1e-4)
try:
    serve(source=source, target=np.ones((3, 20), "int32"))
except tf.errors.InvalidArgumentError as error:
    print(error.message)
"""
    assert (
        "has 24 positions"
        in run_python(code=code, blocked=["keras_attention"], cwd=tmp_path).stdout
    )


def test_a_subclassed_translator_with_two_arguments_and_an_operation_that_xla_lacks():
    class Captioner(keras.Model):
        def __init__(self):
            super().__init__()
            self.words, self.look = layers.Embedding(VOCABULARY, WIDTH), layers.Dense(WIDTH)
            self.rnn, self.head = (
                layers.SimpleRNN(4, return_sequences=True),
                layers.Dense(VOCABULARY),
            )

        def call(self, features, tokens):
            features = tf.ensure_shape(
                tf.numpy_function(np.abs, [features], "float32"), features.shape
            )
            return self.head(self.rnn(self.words(tokens) + self.look(features)[:, None]))

    model, features = Captioner(), normal(3, 7)
    model(features, PROMPTS)
    whole = keras.Model(inputs := [keras.Input((7,)), models.ids()], sharp(model)(*inputs))
    generator = ka.Generator(model, None, pad_id=0)
    assert_same(generator((features, PROMPTS), 5), by_definition(whole, [features, PROMPTS], 1, 5))
    assert summary(generator)[0][model.rnn.name] == STATE
    assert generator((features[:0], PROMPTS[:0]), 5).ids.shape == (0, 5)


def test_a_source_of_strings():
    source, target = keras.Input((), dtype="string", name="source"), models.ids()
    words = layers.TextVectorization(vocabulary=["red", "green", "blue"])(source)
    memory = models.embed(words, mask_zero=True)
    x = ka.MultiHeadAttention(2, name="cross")(models.embed(target), memory)
    model, texts = (
        sharp(models.finish([source, target], x)),
        ["red", "blue sky green", "blue"],
    )
    of_ids = keras.Model([words, target], model.output)
    rows = [[2, 0, 0], [4, 1, 3], [4, 0, 0]]
    expected = by_definition(of_ids, [np.array(rows), PROMPTS], 1, 3)
    generator = ka.Generator(model, None, pad_id=0)
    for given in (tf.constant(texts), np.array(texts), texts):
        assert_same(generator([given, PROMPTS], 3), expected)
    streamed = generator.stream([texts, PROMPTS], 3, ka.PromptCache(8))
    assert np.stack([*streamed], 1).tolist() == [ids for ids, _ in expected]
    assert_cached(generator, {"cross": "from a prepared memory"})


def test_threads_never_draw_one_seed(monkeypatch):
    def slow_assign(variable, value, assign=keras.Variable.assign):
        time.sleep(0.01)  # between reading the seed and moving it on
        return assign(variable, value)

    model = keras.Sequential([models.ids(), layers.Embedding(40, 40)])
    generator = ka.Generator(model, None, pad_id=None, temperature=1.0, seed=0)
    generator([[1]], 16)
    monkeypatch.setattr(keras.Variable, "assign", slow_assign)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        texts = pool.map(lambda _: generator([[1]], 16).ids.numpy().tobytes(), range(16))
    assert len({*texts}) == 16


@pytest.mark.parametrize("way", ["function", "export", "search"])
def test_threads_never_draw_one_seed_in_a_graph(way, tmp_path, monkeypatch):
    def slowly(method):
        def change(variable, *args, **kwargs):
            # Products of matrices, between reading the seed and moving it on.
            x = tf.zeros((200, 200)) + 0 * tf.cast(variable.read_value()[0], "float32")
            with tf.control_dependencies([tf.debugging.check_numerics(x @ x @ x @ x, "")]):
                return method(variable, *args, **kwargs)

        return change

    def sampler():
        return ka.Generator(model, None, pad_id=None, temperature=1.0, seed=0)

    def searcher():
        seeds, step = keras.random.SeedGenerator(0), lambda ids, *_: (model(ids[:, None])[:, 0], ())
        return lambda ids, limit: ka.sample_search(step, (), ids[0], None, limit, seed=seeds)

    model = keras.Sequential([models.ids(), layers.Embedding(40, 40)])
    make, prompt = searcher if way == "search" else sampler, tf.constant([[1]])
    in_python, generator = make(), make()
    series = [in_python(prompt, 16).ids.numpy().tobytes() for _ in range(3)]
    for name in ("assign", "assign_add"):
        kind = type(model.weights[0].value)
        monkeypatch.setattr(kind, name, slowly(getattr(kind, name)))
    sample = tf.function(lambda ids: generator(ids, 16)._asdict())
    if way == "export":
        generator.export(tmp_path, 16)
        saved = tf.saved_model.load(tmp_path)
        sample = saved.serve

    def draw(_):
        return sample(prompt)["ids"].numpy().tobytes()

    assert [*map(draw, range(3))] == series
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert len({*pool.map(draw, range(200))}) == 200


def test_an_export_s_options_have_defaults_and_may_come_in_rows(tmp_path):
    generator = ka.Generator(sharp(models.convolutional()), None, pad_id=0, temperature=2.0)
    generator.export(tmp_path, 9, options=("temperature", "top_k", "seed", "max_new_tokens"))
    saved = tf.saved_model.load(tmp_path)

    def serve(**options):
        options = {name: tf.constant(x) for name, x in options.items()}
        return saved.serve(PROMPTS, **options)["ids"].numpy()

    assert_close(serve(seed=3), generator(PROMPTS, 9, seed=3).ids)
    in_rows = serve(seed=[3] * 3, temperature=[5.0] * 3, max_new_tokens=[4] * 3)
    assert_close(in_rows, generator(PROMPTS, 4, seed=3, temperature=5.0).ids)
    assert np.any(serve() != serve())
    with tf.compat.v1.Session(graph=tf.Graph()) as server:
        signature = tf.compat.v1.saved_model.load(server, ["serve"], str(tmp_path)).signature_def
        inputs, outputs = signature["serving_default"].inputs, signature["serving_default"].outputs
        request = {inputs["tokens"].name: PROMPTS, inputs["seed"].name: [3] * 3}
        found = server.run(outputs["ids"].name, request)
    assert_close(found, serve(seed=3))
    with pytest.raises(tf.errors.InvalidArgumentError, match="the same for every row"):
        serve(temperature=[1.0, 2.0, 1.0])
