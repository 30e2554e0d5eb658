import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from keras_attention import text
from tests.helpers import run_python

SENTENCES = ["the cat sleeps on the mat", "l'homme voit le chat", "the cats see the man"]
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
        (lambda: text.Tokenizer.load(tmp_path / "broken"), "SentencePiece model"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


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
assert tf.saved_model.load("saved_model").serve(x).numpy().tolist() == {expected}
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
