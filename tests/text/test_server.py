"""What a server needs of an export from strings to strings."""

import json
import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from keras_attention._text.export import is_language_model


@pytest.fixture(scope="module")
def tokenizer():
    return ka.text.Tokenizer.learn(["the cat sleeps ."] * 3, 300)


def rest(folder, instances):
    """Answers as the server does: in a session, by the signature's names, and in strict JSON."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(folder))
        signature = graph.signature_def["serving_default"]
        fetches = {name: x.name for name, x in signature.outputs.items()}
        found = session.run(fetches, {signature.inputs["text"].name: instances})
    assert found["score"].dtype == np.float32
    rows = [[x.decode(), float(y)] for x, y in zip(found["text"], found["score"], strict=True)]
    return json.loads(json.dumps(rows, allow_nan=False))


def test_a_language_model_continues_each_row_up_to_a_full_stop(tokenizer, tmp_path):
    size, ids = tokenizer.vocabulary_size, tokenizer("the cat sleeps .").numpy().tolist()
    following = np.full(size, ids[0])
    following[ids[:-1]] = ids[1:]
    table = keras.layers.Embedding(size, size, weights=[30 * np.eye(size)[following]])
    model = keras.Sequential([keras.Input((None,), dtype="int32"), table])
    generator = ka.Generator(model, [ids[-1], tokenizer.end_id], pad_id=0)
    ka.text.export_generator(tmp_path, model, tokenizer, lambda x: generator(x, 6))
    # The server's batcher fills a batch up with copies of a row.
    texts, scores = zip(*rest(tmp_path, ["the", "", "the cat", "é", "the", "the"]), strict=True)
    assert texts == (" cat sleeps", "", " sleeps", " the cat sleeps", " cat sleeps", " cat sleeps")
    np.testing.assert_allclose(scores, 0, atol=1e-4)


@pytest.mark.parametrize(("continues", "space"), [(None, ""), (True, " ")])
def test_a_search_by_hand_is_cut_at_its_length_and_scored_in_json(
    tokenizer, tmp_path, continues, space
):
    def first_word(ids):
        counts = tf.math.count_nonzero(ids, axis=1)
        scores = tf.gather(tf.constant([np.nan, -1, -2, -np.inf, np.nan], tf.float16), counts)
        return ka.SearchResult(ids, tf.cast(counts < 3, tf.int32), scores)

    ka.text.export_generator(tmp_path, [], tokenizer, first_word, continues=continues)
    expected = [[f"{space}cat", -2], ["", 0], ["", float(tf.float32.min)]]
    assert rest(tmp_path, ["cat sleeps", "", "the cat sleeps"]) == expected
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"gave NaN.*\[1\]"):
        rest(tmp_path, ["the", "the cat sleeps ."])


def test_which_models_continue_their_input():
    class Own(keras.Model):
        def call(self, inputs):
            return keras.tree.flatten(inputs)[0]

    def subclassed(inputs):
        (model := Own())(inputs)
        return model

    def functional(*names):
        inputs = {x: keras.Input((None,), dtype="int32", name=x) for x in names}
        return keras.Model(inputs, keras.layers.Concatenate()([*inputs.values()]))

    ids = np.ones((1, 3), "int32")
    assert is_language_model(functional("token_ids", "padding_mask"))
    assert is_language_model(subclassed(ids))
    assert not is_language_model(functional("source", "target"))
    assert not is_language_model(subclassed([ids, ids]))
    assert not is_language_model(subclassed({"source": ids, "target": ids}))


def test_the_graph_is_there_only_beside_its_own_weights(tmp_path, monkeypatch):
    words, table = keras.layers.TextVectorization(vocabulary=["a"]), keras.layers.Embedding(3, 1)
    table.build()
    rename, seen = tf.io.gfile.rename, []

    def watched(source, destination, **options):
        seen.append((os.path.basename(destination), (tmp_path / "saved_model.pb").exists()))
        rename(source, destination, **options)

    def echo(ids):
        return ids, ids[:, 0], table(ids)[:, 0, 0]

    monkeypatch.setattr(tf.io.gfile, "rename", watched)
    for _ in ("into an empty folder", "over an earlier export"):
        seen.clear()
        ka.text.export_generator(tmp_path, table, words, echo)
        assert ("variables.index", False) in seen
        assert seen[-1] == ("saved_model.pb", False)
