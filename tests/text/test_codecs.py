"""Ids become the same text in a call, in a stream and in a graph."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from keras_attention._text.codecs import codec_of

TEXTS = ["Un homme mange.", "un  été à 日本 🙂", " a▁b \ufdd01 \ufdd0", "un\nhomme "]


def vectorization(**options):
    layer = keras.layers.TextVectorization(standardize=None, **options)
    layer.adapt([*TEXTS, "[start] [end]"])
    return layer


@pytest.fixture(scope="module")
def codecs():
    layers = {
        "subwords": ka.text.Tokenizer.learn(["Un homme mange.", "un homme ."], 300),
        "words": vectorization(),
        "characters": vectorization(split="character"),
        "own characters": vectorization(split=lambda x: tf.strings.unicode_split(x, "UTF-8")),
    }
    return {kind: codec_of("tokenizer", layer) for kind, layer in layers.items()}


def written(codec, ids, ends=(), prompt=""):
    """The text of one row, on which all three ways must agree."""
    chunks = [*codec.stream(iter(ids), ends, prompt)]
    in_a_graph = codec.write(tf.constant([ids], tf.int32), [len(ids)], ends, [prompt])
    assert all(chunks)
    assert "".join(chunks) == codec.decode(ids, ends, prompt) == in_a_graph.numpy()[0].decode()
    return "".join(chunks)


@pytest.mark.parametrize("kind", ["subwords", "words", "characters", "own characters"])
def test_a_text_comes_back_whole_and_continues_each_of_its_beginnings(codecs, kind):
    codec = codecs[kind]
    texts = [" ".join(x.split()) for x in TEXTS] if kind == "words" else TEXTS
    if "characters" in kind and tf.__version__.startswith("2.19."):
        texts = [x.replace("\ufdd0", "\ufffd") for x in texts]  # as that version's split does
    for text, ids in zip(texts, codec.encode(texts).tolist(), strict=True):
        assert written(codec, ids) == text
        for prompt in (text[:i] for i in range(1, len(text)) if text[i] == " "):
            count = np.count_nonzero(codec.encode([prompt]))
            assert prompt + written(codec, ids[count:], prompt=prompt) == text


def test_words_get_one_space_after_a_prompt(codecs):
    ids = codecs["words"].encode(["un homme"])[0].tolist()
    found = [written(codecs["words"], ids, prompt=x) for x in ("", "a", "a ", "a\nb\n")]
    assert found == ["un homme", " un homme", "un homme", "un homme"]


def test_broken_bytes_give_valid_text_in_every_way(codecs):
    some = [0x41, 0x80, 0x9F, 0xA9, 0xBF, 0xC0, 0xC3, 0xE0, 0xED, 0xF0, 0xF4, 0xFF]
    for row in np.random.default_rng(0).choice(some, (20, 40)).tolist():
        expected = bytes(row).decode(errors="replace")
        assert written(codecs["subwords"], [4 + x for x in row]) == expected


def test_a_stream_reads_no_id_early(codecs):
    ids = iter(codecs["subwords"].encode(["Un é homme"])[0])
    stream = codecs["subwords"].stream(ids, ())
    assert [next(stream) for _ in range(3)] == ["Un", " ", "é"]
    assert codecs["subwords"].tokens([*ids]) == ["homme"]


def test_a_text_stops_before_an_end_token(codecs):
    codec = codecs["subwords"]
    un, homme, stop = (codec.id_of("end_id", x) for x in ("Un", "homme", "."))
    assert written(codec, [codec.start_id, un, 0, homme, stop, un], {stop}) == "Un homme"
    assert written(codec, [un, stop, codec.end_id, homme]) == "Un."


def test_ids_outside_the_vocabulary(codecs):
    assert written(codecs["words"], [999, 1]) == "[UNK] [UNK]"
    for kind, wrong in (("subwords", 999), ("subwords", -1), ("words", -1)):
        with pytest.raises(ValueError, match="tokenizer lacks"):
            codecs[kind].decode([wrong], ())
        with pytest.raises(ValueError, match="tokenizer lacks"):
            codecs[kind].write([[wrong]], [1], (), "")


def test_the_id_of_a_word(codecs):
    for kind, word, name in [
        ("subwords", "</s>", "</s>"),
        ("subwords", "homme", "▁homme"),
        ("subwords", "\n", "<0x0A>"),
        ("words", "[end]", "[end]"),
        ("characters", " ", " "),
    ]:
        assert codecs[kind].layer.get_vocabulary()[codecs[kind].id_of("end_id", word)] == name
    assert [codecs["words"].id_of("end_id", x) for x in (5, None)] == [5, None]
    for word in ("[END]", "un homme", ""):
        with pytest.raises(ValueError, match="`end_id` must be an id, or one token"):
            codecs["words"].id_of("end_id", word)


def test_labels(codecs):
    def labels(kind, text):
        return codecs[kind].tokens([*codecs[kind].encode([text])[0], 0])

    assert labels("subwords", "Un é.") == ["Un", "␣", "…", "é", ".", "<pad>"]
    assert labels("words", "un chat") == ["un", "[UNK]", ""]
    assert labels("characters", "à é") == ["à", "␣", "é", ""]


def test_a_prompt_is_not_cut_to_the_layer_s_length():
    layer = keras.layers.TextVectorization(vocabulary=[*"abc"], output_sequence_length=2)
    assert codec_of("tokenizer", layer).encode(["A b c"]).tolist() == [[2, 3]]
    assert codec_of("tokenizer", layer, reads_prompts=True).encode(["A b c"]).tolist() == [
        [2, 3, 4]
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: str.split, "be a `keras_attention.text.Tokenizer`"),
        (keras.layers.TextVectorization, "`adapt`"),
        (lambda: keras.layers.TextVectorization(output_mode="count"), "one id for each token"),
    ],
)
def test_what_is_no_tokenizer_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        codec_of("tokenizer", make())
