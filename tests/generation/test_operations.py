"""A layer's operations decide whether it is stepped as it is, or recomputed."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka
from tests.generation import grammar, models
from tests.generation.models import (
    AGAIN,
    CACHE,
    PROMPTS,
    assert_same,
    by_definition,
    sharp,
    summary,
)
from tests.generation.test_stepper import in_chunks
from tests.helpers import assert_close, normal, randomize


@pytest.mark.parametrize("seed", range(45))
@pytest.mark.sweep(every=5)
def test_steps_equal_the_whole_call_and_only_layers_that_mix_are_recomputed(seed):
    grammar.check(seed)


class Own(layers.Layer):
    def __init__(self, function, part=None):
        super().__init__(name="own")
        self.function, self.part = function, part

    def call(self, x):
        return self.function(x) if self.part is None else self.function(x, self.part)


def stepped(layer, data):
    """The summary of a stepper, whose outputs are checked."""
    model = randomize(keras.Sequential([keras.Input((None, *data.shape[2:])), layer]))
    stepper = ka.Stepper(model)
    assert_close(in_chunks(stepper, data, [1, 20]), model(data), 1e-4)
    stepper.summary(print_fn=(text := []).append)
    return text[0]


def test_the_summary_names_the_operation():
    text = stepped(Own(lambda x: tf.cumsum(x, 1)), normal(2, 30, 4))
    assert f"{AGAIN}: it may mix positions, by the operation `cumsum`" in text


def raw_block(x, dense):
    rows = tf.nn.swish(dense(tf.reshape(x, (-1, 4))))
    rows = tf.nn.l2_normalize(rows, -1) * tf.reduce_max(rows, -1, keepdims=True)
    dense.add_loss(tf.reduce_mean(rows))  # which mixes positions, but reaches no output
    return tf.add(x, tf.reshape(rows, tf.shape(x)))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: Own(raw_block, layers.Dense(4)), (4,)),
        (lambda: layers.Conv1D(3, 1), (4,)),
        (lambda: layers.Conv2D(3, (1, 2)), (4, 2)),
        (lambda: layers.TimeDistributed(layers.MaxPooling1D(2)), (4, 2)),
    ],
)
def test_other_position_wise_layers_are_not_recomputed(make, shape):
    assert "recomputed" not in stepped(make(), normal(2, 30, *shape))


def test_a_branch_on_the_values_is_recomputed():
    layer = Own(lambda x: tf.cond(tf.reduce_any(x > 50), lambda: tf.cumsum(x, 1), lambda: x))
    x = keras.Input((None, 4))
    ka.Stepper(keras.Model(x, layer(x))).summary(print_fn=(text := []).append)
    assert "reads a tensor's values in Python" in text[0]


def behind(x):
    at = ops.arange(ops.shape(x)[1])
    return at[None, :, None] - at


MASKS = {
    "padding": (lambda x: (behind(x) >= 0) & (x[:, None, :, 0] < 50), CACHE),
    "negated": (lambda x: ~((behind(x) < 0) | (x[:, None, :, 0] > 50)), CACHE),
    "a far window": (lambda x: (behind(x) >= 0) & (behind(x) < 25), AGAIN),
    "rare queries": (lambda x: (behind(x) == 0) | (behind(x) > 0) & (x[..., :1] < 50), AGAIN),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_is_built_by_hand_keeps_the_cache_only_if_it_hides_whole_keys(name):
    (mask, way), data = MASKS[name], normal(2, 30, 4)
    data[0, 7, 0] = 60
    layer = Own(lambda x, attend: attend(x / 9, attention_mask=mask(x)), ka.MultiHeadAttention(2))
    text = stepped(layer, data)
    assert way in text
    assert (AGAIN in text) == (way == AGAIN)


def square_of_ones(x):
    return ops.ones((1, ops.shape(x)[1], ops.shape(x)[1]), "int32")


@pytest.mark.parametrize(("window", "way"), [(None, CACHE), (40, AGAIN)])
def test_a_mask_from_grids_of_rows_and_columns_in_the_model_s_graph(window, way):
    x, data = keras.Input((None, 4)), normal(1, 60, 4)
    ones = layers.Lambda(square_of_ones, (None, None), dtype="int32", autocast=False)(x)
    row, column = ops.cumsum(ones, 1), ops.cumsum(ones, 2)
    mask = (
        row >= column if window is None else ops.logical_and(row >= column, row < column + window)
    )
    model = keras.Model(x, layers.MultiHeadAttention(2, 4, name="own")(x, x, attention_mask=mask))
    stepper = ka.Stepper(randomize(model))
    assert_close(in_chunks(stepper, data, [3, 45, 46]), model(data), 1e-4)
    assert summary(stepper)[0]["own"] == way


def test_tables_that_a_subclassed_model_makes_are_read_at_each_row_s_own_position():
    class Model(models.Subclassed):
        def call(self, tokens):
            x = self.words(tokens) + self.places.embeddings[: ops.shape(tokens)[1]]
            x = grammar.turned(x)
            return self.head(x + self.attention(x, x, use_causal_mask=True))

    model = Model()
    model.places.build(None)
    model(PROMPTS)
    generator = ka.Generator(sharp(model), None, pad_id=0)
    assert_same(generator(PROMPTS, 9), by_definition(model, PROMPTS, None, 9))
    ways, _ = summary(generator)
    assert ways["own"] == CACHE
    assert AGAIN not in ways.values()
    with pytest.raises(ValueError, match="has 24 positions"):
        generator(PROMPTS, 22)


@pytest.mark.usefixtures("uncompiled")
def test_what_only_a_rare_token_reaches_is_not_taken_for_a_table():
    tokens, flags = models.ids(), layers.Embedding(2, 8)
    x = layers.Embedding(900, 8)(tokens) + Own(
        lambda x, own: own(ops.cast(x == 707, "int32")), flags
    )(tokens)
    model, prompts = sharp(keras.Model(tokens, layers.Dense(900)(x))), np.array([[3, 707]])
    assert_same(
        ka.Generator(model, None, pad_id=0)(prompts, 2), by_definition(model, prompts, None, 2)
    )
