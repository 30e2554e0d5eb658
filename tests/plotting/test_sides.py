"""Which sentence labels each side of a map, in `view`."""

import re

import keras
import numpy as np
import pytest
from keras import layers

import keras_attention as ka
from keras_attention.inspection import attention_maps
from keras_attention.plotting import view
from tests.helpers import normal
from tests.inspection import by_hand
from tests.inspection.by_hand import LABELS

SOURCE, TARGET = [*"abc"], [*"xyz"]
IDS = [np.array([[1, 2, 3]]), np.array([[4, 5, 6]])]


def sides(page):
    return [*by_hand.sides(page).values()]


@pytest.mark.parametrize(("sources", "targets"), [(3, 4), (5, 3)])
def test_shapes_tell_the_sides_of_a_user_s_own_arrays(sources, targets):
    x, y = np.arange(sources) < 3, np.arange(targets) < 3
    own, causal, cross = (np.outer(*pair)[None] / 3 for pair in ((x, x), (y, y), (y, x)))
    maps = dict(enumerate([own, x[None] / 3, causal, cross, y[None] / 3]))
    assert sides(view(maps, SOURCE, TARGET)) == ["abc>abc", ">abc", "xyz>xyz", "xyz>abc", ">xyz"]


def test_equal_shapes_need_dicts_unless_there_is_one_array():
    one = np.tri(3)[None]
    assert sides(view({"rnn": one}, SOURCE, TARGET)) == ["xyz>abc"]
    assert sides(view({"own": one}, {"own": TARGET}, {"own": SOURCE})) == ["abc>xyz"]
    with pytest.raises(ValueError, match=r"belong to the map 'first'\. Give two dicts"):
        view({"first": one, "second": one}, SOURCE, TARGET)
    with pytest.raises(ValueError, match="be a dict if"):
        view({"own": one}, SOURCE, {"own": TARGET})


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
    assert sides(view(maps, dict.fromkeys(maps, SOURCE)))[[*maps].index("cross")] == ">abc"


def test_layers_of_one_sequence_get_its_tokens():
    source, target = keras.Input((3, 4)), keras.Input((3, 4))
    x = ka.LinearAttention(1, 2, name="encoder")(source)
    y = ka.AttentionPooling(name="pool")(ka.LuongAttention(name="cross")(target, x))
    maps = attention_maps(keras.Model([source, target], y), [*normal(2, 1, 3, 4)])
    assert sides(view(maps, SOURCE, TARGET)) == [LABELS["encoder"], LABELS["cross"], ">xyz"]


def test_a_map_that_is_read_alone_knows_its_side():
    maps = attention_maps(recurrent("Keras's"), IDS, layers="encoder")
    assert sides(view(maps, SOURCE, TARGET)) == [LABELS["encoder"]]


@pytest.mark.parametrize(
    "join",
    [
        lambda a, b, x, y: a(x, x) + b(y, y),  # two towers
        lambda a, b, x, y: a(x, y) + b(y, x),  # each input reads the other
    ],
)
def test_a_model_with_no_source_and_target_needs_dicts(join):
    inputs = [keras.Input((3, 4)), keras.Input((3, 4))]
    model = keras.Model(inputs, join(ka.LuongAttention(), ka.LuongAttention(), *inputs))
    maps = attention_maps(model, [*normal(2, 1, 3, 4)])
    for tokens in ([SOURCE], [SOURCE, TARGET]):
        with pytest.raises(ValueError, match="Give two dicts"):
            view(maps, *tokens)


def test_the_heads_of_one_step_are_not_taken_for_queries():
    x = keras.Input((3, 4))
    model = keras.Model(x, ka.MultiHeadAttention(3, 2)(x[:, -1], x))
    assert sides(view(attention_maps(model, normal(1, 3, 4)), SOURCE)) == [">abc"]


def test_a_map_that_only_one_sentence_fits_gets_that_one():
    maps = {"own": np.ones((1, 2, 2))}
    assert sides(view(maps, [*"ab"], TARGET)) == ["ab>ab"]
    assert sides(view(maps, SOURCE, [*"xy"])) == ["xy>xy"]
