"""Which sentence labels each side of a map, in `view`."""

import json
import re

import keras
import numpy as np
import pytest
from keras import layers

import keras_attention as ka
from keras_attention.inspection import attention_maps
from keras_attention.plotting import view

SOURCE, TARGET = [*"abc"], [*"xyz"]
LABELS = {"encoder": "abc>abc", "decoder": "xyz>xyz", "cross": "xyz>abc"}
IDS = [np.array([[1, 2, 3]]), np.array([[4, 5, 6]])]


def sides(page):
    shown = json.loads(re.search("const maps = (.*);", page.html)[1])
    return ["".join(x["queries"]) + ">" + "".join(x["keys"]) for x in shown]


@pytest.mark.parametrize(("sources", "targets"), [(3, 3), (3, 4), (5, 3)])
def test_a_page_gives_each_map_its_side_s_tokens(sources, targets):
    own, causal = np.ones((1, 2, sources, sources)), np.tri(targets)[None]
    cross, pool = np.ones((1, targets, sources)), np.ones((1, sources))
    maps = dict(enumerate([own, pool, causal, cross, causal, cross]))
    assert sides(view(maps, [*"abc"], [*"xyz"])) == ["abc>abc", ">abc", *["xyz>xyz", "xyz>abc"] * 2]
    assert sides(view({"rnn": cross}, [*"abc"], [*"xyz"])) == ["xyz>abc"]
    assert sides(view({"own": own}, {"own": [*"ab"]}, {"own": [*"xy"]})) == ["xy>ab"]


def transformer(attention):
    """Its encoder is causal, its decoder is not, and two cross-attentions follow each other."""
    source, target = (keras.Input((None,), dtype="int32") for _ in range(2))
    x, y = (layers.Embedding(7, 4)(ids) for ids in (source, target))
    x = x + attention(2, 2, name="encoder")(x, x, use_causal_mask=True)
    for name in ("decoder", "cross", "cross_again", "decoder_again"):
        y = y + attention(2, 2, name=name)(y, x if "cross" in name else y)
    return keras.Model([source, target], y)


def recurrent(decoder):
    source, target = (keras.Input((None,), dtype="int32") for _ in range(2))
    x, y = (layers.Embedding(7, 4)(ids) for ids in (source, target))
    x, state = layers.GRU(4, return_sequences=True, return_state=True)(x)
    x = layers.Attention(name="encoder")([x, x])
    if decoder == "ours":
        rnn = ka.AttentionRNN(layers.GRUCell(4), ka.BahdanauAttention(4), name="cross")
        return keras.Model([source, target], rnn(y, x, initial_state=[state]))
    y = layers.GRU(4, return_sequences=True)(y, initial_state=state)
    return keras.Model([source, target], layers.AdditiveAttention(name="cross")([y, x]))


@pytest.mark.parametrize(
    ("build", "kind"),
    [
        (transformer, ka.MultiHeadAttention),
        (transformer, layers.MultiHeadAttention),
        (recurrent, "ours"),
        (recurrent, "Keras's"),
    ],
)
def test_the_model_tells_the_sides_of_equally_long_sentences(build, kind):
    maps = attention_maps(build(kind), IDS)
    expected = {key: LABELS[key.removesuffix("_again")] for key in maps}
    assert sides(view(maps, SOURCE, TARGET)) == [*expected.values()]
    for key in maps:
        assert sides(view({key: maps[key]}, SOURCE, TARGET)) == [expected[key]]
    without_a_target = [re.sub("[xyz]", "", x) for x in expected.values()]
    assert sides(view(maps, SOURCE)) == without_a_target
    with pytest.warns(UserWarning, match="a guess.*Name the sides"):
        view({key: x.copy() for key, x in maps.items()}, SOURCE, TARGET)


def test_layers_of_one_sequence_get_its_tokens():
    source, target = keras.Input((3, 4)), keras.Input((3, 4))
    x = ka.LinearAttention(1, 2, name="encoder")(source)
    y = ka.AttentionPooling(name="pool")(ka.LuongAttention(name="cross")(target, x))
    maps = attention_maps(keras.Model([source, target], y), [*np.random.normal(size=(2, 1, 3, 4))])
    assert sides(view(maps, SOURCE, TARGET)) == [LABELS["encoder"], LABELS["cross"], ">xyz"]


def test_self_attention_that_was_read_without_any_cross_attention_is_a_guess():
    maps = attention_maps(recurrent("Keras's"), IDS, layers="encoder")
    with pytest.warns(UserWarning, match="a guess: {'encoder': 'encoder'}"):
        assert sides(view(maps, SOURCE, TARGET)) == [LABELS["encoder"]]
    assert sides(view(maps, {"encoder": SOURCE})) == [LABELS["encoder"]]


def test_a_map_that_only_one_sentence_fits_gets_that_one():
    maps = {"own": np.ones((1, 2, 2))}
    assert sides(view(maps, [*"ab"], TARGET)) == ["ab>ab"]
    assert sides(view(maps, SOURCE, [*"xy"])) == ["xy>xy"]
