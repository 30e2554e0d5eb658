"""Models whose inputs and outputs are more than tokens in and logits out."""

import textwrap

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_attention as ka
from tests.generation import models
from tests.generation.models import (
    CACHE,
    PROMPTS,
    SOURCE,
    assert_same,
    by_definition,
    sharp,
    summary,
)


def masked_translator(length):
    """Its masks' names do not tell which is whose, and the last input is a mask."""
    names = "from", "to", "a_padding_mask", "b_attention_mask"
    source, target, own, of_source = inputs = [models.ids(name, length) for name in names]
    x = models.embed(target)
    x += ka.MultiHeadAttention(2, 3, name="own")(x, x, value_mask=own, use_causal_mask=True)
    x += ka.MultiHeadAttention(2, 3)(x, models.embed(source), value_mask=of_source)
    return sharp(models.finish(inputs, x))


@pytest.mark.parametrize("length", [None, 10])
def test_the_tokens_mask_marks_the_prompt_and_grows_with_the_text(length, request):
    if length:
        request.getfixturevalue("uncompiled")
    model = masked_translator(length)
    source = np.pad(SOURCE, ((0, 0), (0, 5)))
    plain = [models.ids("source"), models.ids("target", length)]
    masks = [ops.ones_like(plain[1]), ops.cast(plain[0] > 0, "int32")]
    expected = by_definition(keras.Model(plain, model(plain + masks)), [source, PROMPTS], 1, 5)

    generator, prompts = ka.Generator(model, None), np.where(PROMPTS, PROMPTS, 6)
    assert_same(generator([source, prompts, PROMPTS > 0, source > 0], 5), expected)
    assert summary(generator)[0]["own"] == CACHE
    generator.pad_id = 0
    without = {"from": source, "to": PROMPTS, "b_attention_mask": source > 0}
    assert_same(generator(without, 5), expected)
    with pytest.raises(ValueError, match="`inputs` must have the keys"):
        generator({"from": source, "to": PROMPTS, "a_padding_mask": PROMPTS > 0}, 5)


def test_another_input_that_must_grow_is_refused():
    inputs = [models.ids("types"), models.ids("tokens")]
    model = models.finish(inputs, layers.Add()([models.embed(x) for x in inputs]))
    with pytest.raises(ValueError, match=r"needs \['types'\] to be as long as 'tokens'"):
        ka.Generator(model, None)


@pytest.mark.parametrize(("as_dict", "output"), [(True, None), (False, "second")])
@pytest.mark.usefixtures("uncompiled")
def test_output_picks_the_logits_among_several(as_dict, output):
    x = models.embed(tokens := models.ids(), mask_zero=True)
    x = ka.MultiHeadAttention(2, 3, name="own")(x, x, use_causal_mask=True)
    logits, pooled = layers.Dense(11, name="second")(x), layers.GlobalMaxPooling1D()(ops.copy(x))
    model = sharp(keras.Model(tokens, {"z": logits, "a": pooled} if as_dict else [pooled, logits]))
    generator = ka.Generator(model, None, output=output)
    assert_same(generator(PROMPTS, 4), by_definition(keras.Model(tokens, logits), PROMPTS, None, 4))
    assert summary(generator)[0]["own"] == CACHE
    for wrong, message in ((2, "one of the outputs"), (int(as_dict), "Pick one of several")):
        with pytest.raises(ValueError, match=message):
            ka.Generator(model, None, output=wrong)


class Parts(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = layers.Embedding(11, 8), Decoder()


class Decoder(layers.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.head = layers.Embedding(11, 8), layers.Dense(11)

    def call(self, tokens, memory):
        return self.head(self.words(tokens) * ops.mean(memory, axis=1, keepdims=True))


class Joined(Parts):
    def call(self, words, answer, padding_mask=None):
        return self.decoder(answer, self.encoder(words))


@pytest.mark.usefixtures("uncompiled")
def test_a_subclassed_model_takes_its_arguments_by_name():
    model = Joined()
    model(SOURCE, PROMPTS)
    whole = keras.Model(inputs := [models.ids("a"), models.ids("b")], sharp(model)(*inputs))
    expected, generator = by_definition(whole, [SOURCE, PROMPTS], 1, 3), ka.Generator(model, None)
    generator.summary(print_fn=len)  # which derives the step from the shapes of its build
    assert_same(
        generator({"answer": PROMPTS, "words": SOURCE, "padding_mask": PROMPTS > 0}, 3), expected
    )


def follow_the_advice(model):
    with pytest.raises(ValueError, match=r"model = keras\.Model") as refusal:
        ka.Generator(model, None)
    exec(
        textwrap.dedent(str(refusal.value).split("\n\n")[-1]),
        names := {"keras": keras, "model": model},
    )
    return sharp(names["model"])


@pytest.mark.usefixtures("uncompiled")
def test_a_model_without_a_call_is_told_how_to_wrap_itself():
    model = follow_the_advice(Parts())
    found = ka.Generator(model, None, pad_id=0)([SOURCE, PROMPTS], 3)
    assert_same(found, by_definition(model, [SOURCE, PROMPTS], 1, 3))


@pytest.mark.parametrize("with_source", [False, True])
@pytest.mark.usefixtures("uncompiled")
def test_a_one_hot_model_is_told_how_to_wrap_itself(with_source):
    source, x = keras.Input((6,)), keras.Input((None, 11))
    y = layers.SimpleRNN(6, return_sequences=True)(x, initial_state=source if with_source else None)
    model = follow_the_advice(models.finish([source, x] if with_source else x, y, "softmax"))
    inputs, key = ([np.ones((1, 6)), PROMPTS[:1]], 1) if with_source else (PROMPTS[:1], None)
    assert_same(
        ka.Generator(model, None, pad_id=None)(inputs, 3), by_definition(model, inputs, key, 3)
    )
