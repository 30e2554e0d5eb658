"""The options of one call, on a model whose logits are a table that a test can read."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka
from tests.helpers import assert_close, normal

LOGITS = 2 * normal(5, 5)  # of the next token, for each last token
LOG_PROBS = LOGITS - np.logaddexp.reduce(LOGITS, axis=1, keepdims=True)
PROMPTS = np.array([[1, 3], [4, 2]], "int32")


@pytest.fixture(scope="module")
def generator():
    ids = keras.Input((None,), dtype="int32", name="tokens")
    return ka.Generator(
        keras.Model(ids, layers.Embedding(5, 5, weights=LOGITS)(ids)), None, pad_id=-1
    )


def token_scores(prompt, text):
    return LOG_PROBS[[prompt[-1], *text[:-1]], text]


def test_all_beams_and_their_token_scores_are_those_of_a_search_through_every_text(generator):
    options = {
        "beam_size": 25,
        "length_penalty": 0.0,
        "num_results": 4,
        "return_token_scores": True,
    }
    (ids, lengths, scores), each = generator(PROMPTS, 3, **options)
    assert (ids.shape, lengths.shape, each.shape) == ((2, 4, 3), (2, 4), (2, 4, 3))
    for i, prompt in enumerate(PROMPTS):
        texts = [list(x) for x in itertools.product(range(5), repeat=3)]
        totals = sorted((token_scores(prompt, x).sum() for x in texts), reverse=True)
        assert_close(scores[i], np.array(totals[:4]))
        assert_close(each[i], np.stack([token_scores(prompt, x) for x in ids[i].numpy()]))


def test_samples_follow_min_p_and_a_call_s_options_leave_the_generator_s_alone(generator):
    options = {"temperature": 2.0, "min_p": 0.3, "num_results": 400, "return_token_scores": True}
    (ids, _, scores), each = generator(PROMPTS, 1, seed=0, **options)
    for i, last in enumerate(PROMPTS[:, -1]):
        shares = np.exp(LOGITS[last] / 2)
        shares *= shares >= 0.3 * shares.max()
        counts = np.bincount(ids[i, :, 0], minlength=5)
        assert 1 < np.count_nonzero(shares) < 5
        assert_close(counts > 0, shares > 0)
        assert_close(counts / 400, shares / shares.sum(), 0.07)
        assert_close([scores[i], each[i, :, 0]], [LOG_PROBS[last, ids[i, :, 0]]] * 2)
    assert_close(generator(PROMPTS, 1, seed=0, **options)[0].ids, ids)
    assert_close(generator(PROMPTS, 1).ids[:, 0], LOGITS[PROMPTS[:, -1]].argmax(1))


@pytest.mark.parametrize("beams", [1, 3])
def test_a_stop_sequence_ends_a_text_that_is_long_enough_and_counts_in_its_length(generator, beams):
    def count_up(logits, ids, lengths):
        return 50 * ops.one_hot(
            (lengths + np.array([0, 2], "int32")) % 5 if beams == 1 else lengths % 5, 5
        )

    stops = [[3, 0], [0, 1, 2, 3], [2, 3, 4]]  # the first only joins the prompt to the text
    options = {"stop_sequences": stops, "logits_fn": count_up, "beam_size": beams}
    (ids, lengths, scores), each = generator(PROMPTS, 6, return_token_scores=True, **options)
    texts = [[0, 1, 2, 3], [2, 3, 4] if beams == 1 else [0, 1, 2, 3]]
    assert ids.numpy().tolist() == [(text + [-1] * 6)[:6] for text in texts]
    assert lengths.numpy().tolist() == list(map(len, texts))
    expected = [
        np.pad(token_scores(*x), (0, 6 - len(x[1]))) for x in zip(PROMPTS, texts, strict=True)
    ]
    assert_close(each, np.stack(expected))
    assert_close(scores, np.sum(expected, axis=1) / (1 if beams == 1 else 1.5**0.6))
    for least in (4, 5):  # a shorter text goes on, to its next stop sequence
        lengths = generator(PROMPTS, 9, min_new_tokens=least, **options).lengths
        assert lengths.numpy().tolist() == [least, 7 if beams == 1 else least]


def test_logits_fn_sees_the_new_text_and_a_ban_by_it_equals_suppress_ids(generator):
    def no_repeats(logits, ids, lengths):
        is_new = ops.arange(ids.shape[1]) < lengths[:, None]
        return ops.where(
            ops.any((ids[..., None] == ops.arange(5)) & is_new[..., None], 1), -np.inf, logits
        )

    assert (
        np.sort(generator(PROMPTS, 5, logits_fn=no_repeats).ids).tolist() == [[0, 1, 2, 3, 4]] * 2
    )
    banned = int(generator(PROMPTS, 1).ids[0, 0])
    options = {"beam_size": 2, "repetition_penalty": 1.5, "num_results": 2}
    found = generator(
        PROMPTS, 4, logits_fn=lambda x, *_: x - 1e9 * np.eye(5, dtype="float32")[banned], **options
    )
    assert_close(found, generator(PROMPTS, 4, suppress_ids=[banned], **options))


def test_an_export_takes_options_as_inputs(generator, tmp_path):
    names = ("temperature", "top_k", "seed", "max_new_tokens")
    generator.export(tmp_path, 8, options=names)
    serve = tf.saved_model.load(tmp_path).signatures["serving_default"]
    for numbers in ((3.0, 3, 7, 8), (3.0, 3, 8, 5), (0.0, 3, 7, 8)):
        found, (temperature, top_k, seed, count) = (
            serve(tokens=PROMPTS, **dict(zip(names, numbers, strict=True))),
            numbers,
        )
        options = {"temperature": temperature, "top_k": top_k, "seed": seed} if temperature else {}
        assert_close([found["ids"], found["scores"]], generator(PROMPTS, count, **options)[::2])
    for numbers, message in (((-1.0, 3, 7, 8), "at least 0"), ((1.0, 3, 7, 9), "at most 8")):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            serve(tokens=PROMPTS, **dict(zip(names, numbers, strict=True)))


def test_bad_options_are_refused_with_their_cause(generator, tmp_path):
    for options, message in (
        ({"num_results": 2}, "at most `beam_size`"),
        ({"min_p": 0.1}, "`temperature` must be above 0"),
        ({"temperature": 1.0, "min_p": 2}, "from 0 to 1"),
        ({"stop_sequences": [3, 4]}, "lists of token ids"),
        ({"stop_sequences": ["end"]}, "lists of token ids"),
        ({"stop_sequences": [[7]]}, "vocabulary's size"),
        ({"logits_fn": lambda x, *_: x[:, :2]}, "the shape of `logits`"),
    ):
        with pytest.raises(ValueError, match=message):
            generator(PROMPTS, 2, **options)
    with pytest.raises(TypeError, match=r"temprature.* not options"):
        generator(PROMPTS, 2, temprature=1.0)
    for names, message in ((["beam_size"], "must be among"), (["seed"], "need sampling")):
        with pytest.raises(ValueError, match=message):
            generator.export(tmp_path, 2, names)
