import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from ka_examples.models import recurrent, transformer
from ka_examples.models.decoding import Decoder
from tests.generation.models import assert_same, by_definition
from tests.helpers import assert_close, randomize

SMALL = {"width": 8, "depth": 1, "heads": 2, "dropout": 0.1, "scale": True}
MODELS = {
    "bahdanau": lambda: recurrent.build(13, ka.BahdanauAttention(5), width=6, units=8, dropout=0.1),
    "fixed": lambda: recurrent.build(13, None, width=6, units=8, dropout=0.1),
    "one way": lambda: recurrent.build(13, None, width=6, units=8, dropout=0, bidirectional=False),
    "transformer": lambda: transformer.build(13, **SMALL),
    "quick": lambda: randomize(transformer.build(13, **SMALL, quick=True)),  # or branches are 0
}
DECODERS = {  # how `Generator.summary` describes each model's decoder
    "bahdanau": {"by its state, from a prepared memory"},
    **{name: {"by its state"} for name in ("fixed", "one way")},
    **{name: {"from a cache", "from a prepared memory"} for name in ("transformer", "quick")},
}
SOURCE = tf.constant([[4, 5, 6, 7], [8, 9, 0, 0], [0, 0, 0, 0]])
TARGET = tf.constant([[1, 5, 3], [1, 12, 4], [1, 7, 7]])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sweep(every=3)
def test_decoding_step_by_step_equals_the_model_and_padding_changes_nothing(name):
    model = MODELS[name]()
    expected = model((SOURCE, TARGET))
    assert_close(expected[1:2], model((SOURCE[1:2, :2], TARGET[1:2])), 1e-4)
    generator = ka.Generator(model, None, pad_id=0)
    inputs = [SOURCE.numpy(), TARGET.numpy()]
    assert_same(generator(inputs, 3), by_definition(model, inputs, 1, 3))
    generator.summary(print_fn=(summaries := []).append)
    # A row for a failed check, or for a layer that is recomputed, would add another description.
    described = {re.split(r"  +", row.strip())[-1] for row in summaries[0].splitlines()}
    assert described - {"computed once", "at each step"} == DECODERS[name]


@pytest.mark.parametrize("beam_size", [1, 3])
def test_a_row_s_limit_is_its_own(beam_size):
    model, never_ends = MODELS["fixed"](), np.where(np.arange(13) == 2, -1e4, 0).astype("float32")
    result = Decoder(keras.Model(model.input, model.output + never_ends), 1, 2, beam_size)(SOURCE)
    assert result.lengths.numpy().tolist() == [2 * 4 + 10, 2 * 2 + 10, 1]
    assert np.all(result.ids[1, 13:] == 2)
