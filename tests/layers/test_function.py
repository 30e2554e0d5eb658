"""`ka.ops.dot_product_attention` against Keras's function and against the layer."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from tests.helpers import assert_close, in_mode, normal, padding, randomize, with_gradients

attend = ka.ops.dot_product_attention
QUERY, KEY, VALUE = normal(3, 5, 4, 6), normal(3, 7, 2, 6), normal(3, 7, 2, 6, seed=1)
REAL = padding([7, 4, 1], 7)


@pytest.mark.parametrize("flash_attention", [None, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"mask": REAL[:, None, None], "bias": normal(4, 5, 7)},
        {"mask": np.tri(5, 7, dtype=bool), "bias": normal(7), "scale": np.array(0.7, "float32")},
        {"mask": (normal(4, 5, 7) > 0) | (np.arange(7) == 2), "is_causal": False},
    ],
)
def test_it_gives_keras_s_numbers_and_gradients(options, flash_attention, small_tiles):
    def keras_s(query, key, value):
        key, value = (tf.repeat(x, 2, axis=2) for x in (key, value))
        return keras.ops.dot_product_attention(query, key, value, **options)

    found = with_gradients(
        lambda *x: attend(*x, **options, flash_attention=flash_attention), [QUERY, KEY, VALUE]
    )
    assert_close(found, with_gradients(keras_s, [QUERY, KEY, VALUE]), 1e-4)
    assert len(small_tiles) == bool(flash_attention)


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_an_empty_row_gives_zeros_and_what_is_hidden_may_be_nan(mode):
    def run(query, key, value, mask):
        return with_gradients(lambda *x: attend(*x, mask=mask), [query, key, value])

    reads = padding([5, 0, 2], 5)
    mask = np.repeat(REAL[:, None, None] & reads[:, None, :, None], 4, axis=1)
    specs = [tf.TensorSpec((None, None, *x.shape[2:])) for x in (QUERY, KEY, VALUE)]
    run = in_mode(mode, run, [*specs, tf.TensorSpec((None,) * 4, tf.bool)])
    pairs = (QUERY, reads), (KEY, REAL), (VALUE, REAL)
    found = run(*(np.where(real[..., None, None], x, np.nan) for x, real in pairs), mask)
    assert_close(found, run(QUERY, KEY, VALUE, mask))
    assert not found[0].numpy()[~reads].any()


def test_its_own_options_are_the_layer_s():
    bias, ids = (
        randomize(ka.RelativeBias(4, 8, 5)),
        (np.arange(5)[None] // 3, np.arange(7)[None] // 4),
    )
    shared = {"sliding_window": 3, "position_bias": [bias, ka.ALiBi(4)]}
    found = attend(QUERY, KEY, VALUE, attn_logits_soft_cap=0.8, segment_ids=ids, **shared)
    query, key, value = (x.swapaxes(1, 2) for x in (QUERY, KEY, VALUE))
    expected = ka.ScaledDotProductAttention(soft_cap=0.8, **shared)(
        query, value, key, segment_ids=ids
    )
    assert_close(found, np.swapaxes(expected, 1, 2))


def test_dropout_always_applies_and_follows_its_seed():
    x, seeds = np.zeros((1, 64, 1, 64), "float32"), keras.random.SeedGenerator(0)
    eye = np.eye(64, dtype="float32")[None, :, None]
    first, again, second, third = (
        attend(x, x, eye, dropout=0.25, seed=s).numpy() for s in (1, 1, seeds, seeds)
    )
    assert abs(np.mean(first == 0) - 0.25) < 0.03
    assert_close(first.max(), 1 / 64 / 0.75)
    assert (first == again).all()
    assert (second != third).any()


def test_it_is_a_node_of_a_functional_model_that_saves(tmp_path):
    x, mask = keras.Input((None, 4, 6)), keras.Input((1, 1, None), dtype="bool")
    model = keras.Model([x, mask], attend(x, x, x, mask=mask, scale=0.3, is_causal=True))
    model.save(tmp_path / "model.keras")
    real = REAL[:, None, None, :5]
    expected = keras.ops.dot_product_attention(QUERY, QUERY, QUERY, None, real, 0.3, True)
    assert_close(keras.saving.load_model(tmp_path / "model.keras")([QUERY, real]), expected)
    with pytest.raises(ValueError, match="inside a layer of your own"):
        attend(x, x, x, dropout=0.1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": QUERY[:, :, 0]}, r"`query` must have shape \(batch, length, heads, width\)"),
        ({"key": KEY[..., :5]}, "`key` must have the width of `query`"),
        ({"value": VALUE[:, :6]}, "`key` must have the length of `value`"),
        ({"query": QUERY[:, :, :3]}, "heads that divide"),
        ({"mask": normal(5, 7)}, "`mask` must be boolean"),
        ({"bias": REAL[:, None, None]}, "`bias` must be floating-point"),
        ({"mask": REAL}, "`mask` must broadcast to"),
        ({"dropout": 1.0}, "`dropout` must"),
        ({"sliding_window": 0}, "`sliding_window` must"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        attend(**{"query": QUERY, "key": KEY, "value": VALUE, **change})
