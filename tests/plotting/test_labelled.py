"""Maps that carry their tokens, and what the pictures make of them."""

import html
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_attention as ka
from keras_attention._inspection.labelled import Sentence, with_tokens
from keras_attention._text.codecs import codec_of
from keras_attention.inspection import attention_maps, by_word
from keras_attention.plotting import highlight, plot_alignment, plot_heads, view
from tests.helpers import assert_close, randomize, shown_in
from tests.plotting.test_plotting import texts

SOURCE = ["a", "dog", "s", "run"]
READ, WRITTEN = ["<s>", "un", "chien", "s"], ["un", "chien", "s", "</s>"]


@pytest.fixture(scope="module")
def tokenizer():
    return ka.text.Tokenizer.learn(["a dog run", "un chien"], 400)


@pytest.fixture(scope="module")
def maps(tokenizer):
    """A translator's, for two examples. All axes are equally long, so no shape tells them apart."""
    inputs = [keras.Input((None,), dtype="int32") for _ in range(2)]
    y, x = map(layers.Embedding(400, 8, mask_zero=True), inputs)
    x = ka.MultiHeadAttention(4, 2, name="encoder")(x, x)
    y = ka.MultiHeadAttention(4, 2, name="decoder")(y, y, use_causal_mask=True)
    y = ka.AttentionRNN(layers.GRUCell(8), ka.BahdanauAttention(4), name="cross")(y, x)
    y = ka.MultiHeadAttention(4, 2, name="again")(y, y, use_causal_mask=True)
    model = randomize(keras.Model(inputs, ka.AttentionPooling(name="pool")(y)))
    source = tokenizer(["a dogs run", "run"])
    read, written = tokenizer.teacher_forcing(["un chiens", "un"])
    rows = [[*map(codec_of("", tokenizer).tokens, ids)] for ids in (read, written, source)]
    sentences = Sentence(0, rows[0], rows[1]), Sentence(1, rows[2], rows[2])
    return with_tokens(attention_maps(model, [read, source]), *sentences)


def sides(page):
    return {x["name"]: (x["queries"], x["keys"]) for x in shown_in(page)}


def test_a_page_needs_only_the_maps(maps):
    assert sides(view(maps)) == {
        "encoder": (SOURCE, SOURCE),
        "decoder": (WRITTEN, READ),
        "cross": (WRITTEN, SOURCE),
        "again": (WRITTEN, READ),
        "pool": ([], READ),
    }
    assert sides(view(maps, example=1))["cross"] == (["un", "</s>"], ["run"])
    assert sides(view(maps, [*"abcd"]))["cross"] == (WRITTEN, [*"abcd"])
    assert sides(view({"cross": np.array(maps["cross"])})) == {"cross": ([], [])}


def test_a_plot_needs_only_a_slice_of_a_map(maps):
    heads = maps["decoder"][0]
    for ax in (plot_heads(heads).axes[0], plot_alignment(heads.mean(axis=0))):
        assert [texts(ax.get_yticklabels()), texts(ax.get_xticklabels())] == [WRITTEN, READ]
    assert_close(ax.images[0].get_array(), np.array(heads).mean(axis=0))


@pytest.mark.parametrize(
    ("change", "queries", "keys"),
    [
        (lambda x: x[0, 1, 1:, ::-1], WRITTEN[1:], READ[::-1]),
        (lambda x: np.max(x, axis=1)[0], WRITTEN, READ),
        (lambda x: x[0, :, 2], None, READ),  # heads and keys
        (lambda x: x[0].sum(axis=1), None, READ),
        (lambda x: x[0, 0, :, 2], None, None),  # one key's column
        (lambda x: x.mean(axis=0), None, None),  # of two sentences
        (lambda x: x[0, 0].T, None, None),
        (lambda x: x[0, 0] @ x[0, 0], None, None),
    ],
)
def test_tokens_stay_only_where_they_are_still_true(maps, change, queries, keys):
    changed = change(maps["decoder"])
    np.testing.assert_array_equal(changed, change(np.array(maps["decoder"])))
    assert [getattr(changed, f"{x}_tokens", None) for x in ("query", "key")] == [queries, keys]


def test_a_map_still_gives_plain_numbers(maps):
    weights = maps["decoder"]
    assert {type(x) for x in (weights.max(), weights.min(), weights[0, 0, 0, 0])} == {np.float32}


def test_by_word_adds_keys_and_averages_queries(maps):
    words, pieces = by_word(maps), np.array(maps["cross"])
    columns = np.stack([pieces[0, :, 0], pieces[0, :, 1] + pieces[0, :, 2], pieces[0, :, 3]], 1)
    expected = np.stack([columns[0], (columns[1] + columns[2]) / 2, columns[3]])
    assert_close(np.array(words["cross"][0, :3, :3]), expected)
    found = sides(view(words))
    assert found["cross"] == (["un", "chiens", "</s>"], ["a", "dogs", "run"])
    assert found["decoder"][1] == found["pool"][1] == ["<s>", "un", "chiens"]
    assert sides(view(words, example=1))["cross"] == (["un", "</s>"], ["run"])
    with pytest.raises(ValueError, match="carry their tokens"):
        by_word({"cross": pieces})


def marks(page):
    found = re.findall(r'<span class="(\w+)" style="--tint: (.*?)" title="(.*?)">(.*?)<', page.html)
    return [(html.unescape(word), title, float(tint)) for _, tint, title, word in found]


def test_highlight_joins_subwords_and_leaves_out_padding(tokenizer):
    tokens = tokenizer.tokens(tokenizer("a dogs é"))
    page = highlight(tokens, [0.1, 0.2, 0.3, 0.1, 0.1, 0.2, 0, 0])
    assert marks(page) == [("a", "0.10", 0.2), ("dogs", "0.50", 1), ("é", "0.40", 0.8)]
    assert marks(highlight(["a", ""], [0.2, 0.8]))[1] == ("<pad>", "0.80", 1)
    tokens = tokenizer.tokens(tokenizer("日本 a▁b"))
    assert [x[0] for x in marks(highlight(tokens, [1] * len(tokens)))] == ["日", "本", "a▁b"]


@pytest.mark.parametrize(
    ("tokens", "weights", "message"),
    [
        ("a b", [0.5, 0.5], "`tokens` must be a list"),
        (None, [0.5, 0.5], "`tokens` must be given"),
        (["a"], [[1.0]], "pick one example"),
        (["a"], [np.nan], "diverged"),
    ],
)
def test_highlight_s_refusals(tokens, weights, message):
    with pytest.raises(ValueError, match=message):
        highlight(tokens, weights)


@pytest.mark.parametrize("split", [None, "whitespace", "character"])
def test_a_model_that_takes_strings_labels_its_own_maps(tokenizer, split):
    if split:
        tokenizer = layers.TextVectorization(split=split)
        tokenizer.adapt(["a dogs run"])
    parts = [tokenizer, layers.Embedding(400, 4, mask_zero=True), ka.AttentionPooling(name="pool")]
    model, strings = keras.Sequential([keras.Input((), dtype="string"), *parts]), ["a dogs", "run"]
    _, expected = parts[2](parts[1](tokenizer(strings)), return_attention_scores=True)
    for form in (list, np.array, tf.constant):
        weights = attention_maps(model, form(strings))["pool"]
        assert_close(np.array(weights), expected)
        assert [x[0] for x in marks(highlight(None, weights[0]))] == ["a", "dogs"]


def test_head_effects_takes_a_list_of_strings(tokenizer):
    x = layers.Embedding(400, 4)(tokenizer(strings := keras.Input((), dtype="string")))
    model, batch = keras.Model(strings, ka.MultiHeadAttention(2)(x)), ["a dogs", "run"]
    effects = [ka.inspection.head_effects(model, x, np.sum) for x in (batch, tf.constant(batch))]
    assert_close(*effects)


def test_strings_for_a_model_that_takes_ids_are_refused():
    model = keras.Sequential([keras.Input((None,)), layers.Embedding(9, 4), ka.AttentionPooling()])
    for strings, message in ((["a", "b"], "takes no strings"), ("a", "not one string")):
        with pytest.raises(ValueError, match=message):
            attention_maps(model, strings)


def test_a_subclassed_model_is_told_to_tokenize_only_if_it_fails_on_strings():
    class Classifier(keras.Model):
        def __init__(self, read):
            super().__init__()
            self.read, self.embed, self.pool = read, layers.Embedding(9, 4), ka.AttentionPooling()

        def call(self, x):
            return self.pool(self.embed(self.read(x)))

    (of_ids := Classifier(lambda x: x))(np.ones((1, 3), "int32"))
    with pytest.raises(ValueError, match="call your tokenizer on the strings first"):
        attention_maps(of_ids, ["a b", "c"])
    with pytest.raises(Exception, match="Embedding") as raised:
        attention_maps(of_ids, np.full((1, 3), 9))
    assert "tokenizer" not in str(raised.value)

    hashing = Classifier(lambda x: tf.strings.to_hash_bucket(tf.strings.split(x).to_tensor(), 9))
    hashing(tf.constant(["a"]))
    assert [x.shape for x in attention_maps(hashing, ["a b", "c"]).values()] == [(2, 2)]
