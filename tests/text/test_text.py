import pickle
import random
import re
import sys
from unittest import mock

import keras
import numpy as np
import pytest
import sentencepiece
import tensorflow as tf

import keras_attention as ka
from keras_attention import text
from keras_attention._text import vocabulary
from tests.generation.models import by_definition, embed, finish, recurrent, sharp
from tests.generation.models import ids as token_ids
from tests.helpers import ROOT, assert_close, run_python

SENTENCES = ["the cat sleeps on the mat", "l'homme voit le chat", "the cats see the man"]
GPU = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
AWKWARD = [
    "",
    " ",
    "  two  spaces ",
    "tab\tand\nline",
    "日本語",
    "🙂",
    "e\u0301 ﬁ",
    "<s> </s> <unk> <0x41>",
    "a▁b",
    "\ufdd01\ufdd0▁",
    "\0",
]


@pytest.fixture(scope="module")
def tokenizer():
    return text.Tokenizer.learn(iter(SENTENCES), 300)


def round_trip(tokenizer, strings):
    return [s.decode() for s in tokenizer.detokenize(tokenizer(strings)).numpy()]


def test_no_character_is_lost(tokenizer):
    rng = random.Random(0)
    mixed = ["".join(rng.choices(AWKWARD + SENTENCES, k=3)) for _ in range(300)]
    assert round_trip(tokenizer, AWKWARD + mixed) == AWKWARD + mixed


def test_a_list_takes_a_faster_way_to_the_ids_of_a_tensor(tokenizer):
    rng = random.Random(1)
    mixed = ["".join(rng.choices(AWKWARD + SENTENCES, k=3)) for _ in range(300)]
    faster = vocabulary.encode_on_all_cores
    for strings in (mixed, [b"the \xff\xc3 cat", b"\xe6\x97"], [""], []):
        with mock.patch.object(vocabulary, "encode_on_all_cores", wraps=faster) as spy:
            expected = tokenizer(tf.constant(strings, tf.string))
            assert not spy.called
            found = tokenizer(strings)
            assert spy.called
        np.testing.assert_array_equal(found, expected, strict=True)


def test_ids(tokenizer):
    ids = tokenizer(["the cat", "", "the"]).numpy()
    assert ids.dtype == np.int32
    assert (ids != 0).sum(1).tolist() == [2, 0, 1]
    assert tokenizer.tokens(ids[0]) == ["▁the", "▁cat"]
    assert tokenizer([""]).shape == (1, 1)
    assert tokenizer.vocabulary_size == 300
    the, cat = ids[0]
    assert tokenizer.detokenize([tokenizer.start_id, the, tokenizer.end_id, cat]) == "the"
    assert tokenizer.detokenize(np.array([[[the], [cat]]])).numpy().tolist() == [[b"the", b"cat"]]


def test_teacher_forcing(tokenizer):
    (the, cat), start, end = tokenizer("the cat").numpy(), tokenizer.start_id, tokenizer.end_id
    texts = ["the cat", "", "the"]
    inputs, labels = (
        [[start, the, cat], [start, 0, 0], [start, the, 0]],
        [[the, cat, end], [end, 0, 0], [the, end, 0]],
    )
    (piped,) = tf.data.Dataset.from_tensor_slices(texts).batch(3).map(tokenizer.teacher_forcing)
    for pair in (piped, *map(tokenizer.teacher_forcing, (texts, np.array(texts)[:, None]))):
        assert [x.numpy().tolist() for x in pair] == [inputs, labels]
    assert [x.numpy().tolist() for x in tokenizer.teacher_forcing(texts[0])] == [
        inputs[0],
        labels[0],
    ]
    with pytest.raises(ValueError, match=r"shape \(batch,\)"):
        tokenizer.teacher_forcing([["the", "cat"]])


def test_learning_and_loading_print_nothing(tokenizer, tmp_path, capfd):
    """Each vocabulary is new to the process, as TensorFlow opens one only once."""
    text.Tokenizer.learn(["a quiet vocabulary"], 300)(["quiet"])
    (tmp_path / "model").write_bytes(model := vocabulary.learn(["another quiet one"], 300))
    loaded = text.Tokenizer.load(tmp_path / "model")
    assert capfd.readouterr() == ("", "")
    plain = sentencepiece.SentencePieceProcessor(model_proto=model)
    strings = ["another  one", "\0\0é\t🙂 "]
    assert loaded.tokenize(strings).to_list() == plain.encode(strings)
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == model


def test_learning_from_little_text_or_from_more_characters_than_fit():
    assert text.Tokenizer.learn(["ab"], 8000).vocabulary_size < 300
    many = ["".join(map(chr, range(0x4E00, 0x5200)))]
    assert round_trip(text.Tokenizer.learn(many, 300), many) == many


def test_refusals(tmp_path):
    (tmp_path / "broken").write_bytes(b"not a model")
    for call, message in [
        (lambda: text.Tokenizer.learn(SENTENCES, 100), "`vocabulary_size` must"),
        (lambda: text.Tokenizer.learn("one string", 300), "not one string"),
        (lambda: text.Tokenizer.learn(["", " "], 300), "some text"),
        (lambda: text.Tokenizer.learn([1, 2], 300), "strings alone"),
        (lambda: text.Tokenizer.learn(tf.data.Dataset.from_tensors("a").repeat(), 300), "repeat"),
        (lambda: text.Tokenizer.load(tmp_path / "broken"), "SentencePiece model"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.processes
def test_it_saves_alone_and_inside_a_model(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "tokenizer.model")
    expected = tokenizer(SENTENCES).numpy().tolist()
    assert text.Tokenizer.load(tmp_path / "tokenizer.model")(SENTENCES).numpy().tolist() == expected
    strings = keras.Input((), dtype="string")
    model = keras.Model(strings, tokenizer(strings))
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "saved_model", verbose=False)
    code = f"""
import keras, keras_attention, tensorflow as tf
x = tf.constant({SENTENCES})
assert keras.saving.load_model("model.keras")(x).numpy().tolist() == {expected}
saved = tf.saved_model.load("saved_model")
assert saved.serve(x).numpy().tolist() == {expected}
"""
    run_python(code=code, cwd=tmp_path)


@pytest.mark.parametrize("search", [ka.greedy_search, ka.beam_search])
def test_an_exported_generator_answers_in_order_and_refuses_what_is_too_long(
    tokenizer, search, tmp_path
):
    size = tokenizer.vocabulary_size
    table = keras.layers.Embedding(size, size, weights=[30 * np.eye(size)])

    def echo(source):
        wanted = tf.pad(source, [[0, 0], [0, 1]])
        wanted = tf.where(wanted == 0, tokenizer.end_id, wanted)

        def step(ids, position, wanted):
            return table(tf.gather(wanted, position, batch_dims=1)), position + 1

        zeros = tf.zeros_like(source[:, 0])
        return search(step, zeros, zeros, tokenizer.end_id, tf.shape(wanted)[1], constants=wanted)

    text.export_generator(
        tmp_path, table, tokenizer, echo, max_length=40, tokens_per_batch=20, max_batch_size=99
    )
    loaded = tf.saved_model.load(str(tmp_path))
    serve = loaded.signatures["serving_default"]
    answer = serve(text=tf.constant(SENTENCES + AWKWARD))
    assert [s.decode() for s in answer["text"].numpy()] == SENTENCES + AWKWARD
    np.testing.assert_allclose(answer["score"], 0, atol=1e-3)
    assert serve(text=tf.constant([], tf.string))["text"].shape == (0,)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"at most 40 tokens.*\[1\]"):
        serve(text=tf.constant(["the", "the " * 41]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"at most 40 tokens.*\[0\]"):
        serve(text=tf.constant(["🙂" * 10**6]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="at most 99 strings"):
        serve(text=tf.constant(["the"] * 100))


@pytest.mark.parametrize(
    "form",
    [
        tf.constant,
        np.array,
        lambda x: np.array(x, object)[:, None],
        lambda x: tf.ragged.constant([x[:1], x[1:]]),
        tf.data.Dataset.from_tensor_slices,
        lambda x: tf.data.Dataset.from_tensor_slices(x).batch(2),
        lambda x: tf.data.Dataset.from_tensor_slices((x, [0, 1, 0])).batch(2),
    ],
)
def test_it_learns_from_what_text_vectorization_adapts_to(form, tokenizer):
    assert text.Tokenizer.learn(form(SENTENCES), 300).get_vocabulary() == tokenizer.get_vocabulary()


@pytest.mark.parametrize(
    "sentence", [*filter(str.strip, AWKWARD), "▅", "a▅b", "<s>", "<unk>", "x" * 70_000], ids=len
)
def test_it_learns_from_any_text(sentence):
    learned = text.Tokenizer.learn([sentence], 262)
    assert round_trip(learned, [sentence, "other"]) == [sentence, "other"]


def test_it_learns_around_what_is_not_unicode():
    assert "▁caf" in text.Tokenizer.learn([b"caf\xe9", "caf\udce9"], 300).get_vocabulary()


@pytest.mark.parametrize("shape", [(), (1,)])
def test_as_a_keras_layer(shape, tokenizer):
    pooled = [keras.layers.Embedding(300, 1, mask_zero=True), ka.AttentionPooling()]
    model = keras.Sequential([keras.Input(shape, dtype="string"), tokenizer, *pooled])
    with mock.patch.object(tf.config, "list_physical_devices", return_value=[GPU]):
        model.compile("adam", "mse")
    assert model.jit_compile is False
    strings = tf.reshape(SENTENCES, (-1, *shape))
    model.fit(strings, np.ones(3), verbose=0)
    keras.utils.set_random_seed(1)
    expected = model.predict(strings, verbose=0)
    assert_close(pickle.loads(pickle.dumps(model)).predict(strings, verbose=0), expected)
    assert model.compute_output_shape((None, *shape)) == (None, 1)
    (ids,) = tf.data.Dataset.from_tensor_slices(strings).batch(3).map(tokenizer)
    assert_close(ids, tokenizer(SENTENCES))


def test_two_tokenizers_in_one_export(tokenizer, tmp_path):
    other, strings = text.Tokenizer.learn(["the the zebra"], 280), keras.Input((), dtype="string")
    model = keras.Model(strings, [tokenizer(strings), other(strings)])
    model.export(tmp_path / "model", verbose=False)
    x = tf.constant(SENTENCES)
    saved = tf.saved_model.load(str(tmp_path / "model"))
    assert_close(saved.serve(x), model(x))

    def first_ids_of_both(ids):
        both = tf.stack([x[:, 0] for x in model(tokenizer.detokenize(ids))], axis=1)
        scores = tf.cast(1000 * both[:, 0] + both[:, 1], tf.float32)
        return ka.SearchResult(ids, 0 * ids[:, 0], scores)

    text.export_generator(tmp_path / "generator", model, tokenizer, first_ids_of_both)
    loaded = tf.saved_model.load(str(tmp_path / "generator"))
    assert_close(loaded.serve(x)["score"], first_ids_of_both(tokenizer(x)).scores)


def test_a_file_cut_off_anywhere_is_refused_by_name(tokenizer, tmp_path):
    tokenizer.save(path := tmp_path / "tokenizer.model")
    whole = path.read_bytes()
    for size in [*range(0, len(whole), 97), *range(len(whole) - 150, len(whole))]:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"tokenizer\.model: .*cut off"):
            text.Tokenizer.load(path)


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")
@pytest.mark.processes
def test_limits_on_the_disk_on_memory_and_on_time(tmp_path):
    run_python(ROOT / "tests/text/under_limits.py", cwd=tmp_path)


def test_a_generator_between_two_of_keras_s_tokenizers(tmp_path):
    words = ["[start]", "[end]", *"abcdef"]
    reader = keras.layers.TextVectorization(vocabulary=["the", "cat", "sleeps"])
    writer = keras.layers.TextVectorization(vocabulary=words, standardize=None)
    model, sentences = sharp(recurrent()), ["The cat sleeps!", "a cat here", "sleeps the cat"]
    inputs = [reader(sentences).numpy(), np.full((3, 1), 2)]
    end_id = by_definition(model, inputs, 1, 4)[0][0][-1]
    generator = ka.Generator(model, end_id)

    def generate(ids):
        return generator([ids, 2 * tf.ones_like(ids[:, :1])], max_new_tokens=4)

    text.export_generator(tmp_path, model, reader, generate, target_tokenizer=writer)
    loaded, vocabulary = tf.saved_model.load(str(tmp_path)), [*writer.get_vocabulary(), "[UNK]"]
    expected = [
        " ".join(vocabulary[x] for x in ids if x not in (0, end_id))
        for ids, _ in by_definition(model, inputs, 1, 4, end_id)
    ]
    assert any(expected)
    assert [x.decode() for x in loaded.serve(sentences)["text"].numpy()] == expected


def test_ids_that_are_not_whole_are_refused(tokenizer):
    assert tokenizer.tokens([40.0]) == tokenizer.tokens([40])
    for use in (tokenizer.tokens, tokenizer.detokenize):
        for wrong in (40.5, 2**32 + 40):
            with pytest.raises(ValueError, match="whole numbers"):
                use([wrong])


def test_an_empty_string_does_not_fail_the_others_in_its_call(tmp_path):
    words = keras.layers.TextVectorization(vocabulary=[*"abcdefghi"])
    model = sharp(finish(tokens := token_ids(), embed(tokens, mask_zero=True)))
    generator = ka.Generator(model, None, suppress_ids=[0])
    text.export_generator(tmp_path, model, words, lambda x: generator(x, 3))
    loaded = tf.saved_model.load(str(tmp_path))
    alone, found = loaded.serve(["a b"]), loaded.serve(["", "a b", "?"])
    assert found["text"].numpy().tolist() == [b"", alone["text"][0].numpy(), b""]
    assert re.fullmatch(r"( \S+){3}", alone["text"][0].numpy().decode())  # it continues "a b"
    assert_close(found["score"], np.array([0, alone["score"][0], 0]))
