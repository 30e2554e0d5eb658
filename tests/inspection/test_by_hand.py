"""Maps and head effects of attention that is written by hand."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from tensorflow.nn import softmax as imported_softmax

import keras_attention as ka
from keras_attention.inspection import AttentionMonitor, attention_maps, head_effects, rollout
from tests.helpers import assert_close, normal
from tests.inspection import by_hand
from tests.inspection.by_hand import (
    HEADS,
    LENGTH,
    NO_ATTENTION,
    Block,
    X,
    around,
    mixed,
    scores,
    softmax,
    tagger,
)


def in_tensorflow(layer, q, k, v):
    weights = tf.nn.dropout(tf.identity(tf.nn.softmax(scores(q, k), axis=-1)), 0.0)
    return tf.transpose(tf.matmul(weights, tf.transpose(v, (0, 2, 1, 3))), (0, 2, 1, 3))


WAYS = {
    **by_hand.WAYS,
    "tf.nn.softmax": in_tensorflow,
    "imported": lambda _, q, k, v: tf.einsum("bhqk,bkhd->bqhd", imported_softmax(scores(q, k)), v),
    "tf.function": tf.function(in_tensorflow),
}


@pytest.mark.parametrize("name", WAYS)
def test_maps_and_head_effects_of_each_way_to_write_it(name):
    by_hand.check_maps_and_effects(WAYS[name])


@pytest.mark.parametrize("name", NO_ATTENTION)
def test_another_softmax_is_no_map(name):
    by_hand.check_no_map(NO_ATTENTION[name])


@pytest.mark.parametrize("name", ["Softmax", "Keras's function", "our function"])
def test_reading_changes_no_output_and_leaves_nothing_patched(name):
    model, seen, methods = tagger(WAYS[name]), [], (layers.Layer.__call__, layers.Softmax.call)
    watched = keras.Sequential([model, layers.Lambda(lambda x: seen.append(x) or x)], name="all")
    expected = watched(X)
    size = attention_maps(watched, X)[f"{model.name}/first"].nbytes
    assert seen[-1] is not expected
    assert_close(seen[-1], expected, 0)
    assert [*attention_maps(model, X, layers="second", max_bytes=size)] == ["second"]
    with pytest.raises(ValueError, match=f"^The maps up to 'second' would take {2 * size:,} bytes"):
        attention_maps(model, X, max_bytes=2 * size - 1)
    assert (layers.Layer.__call__, layers.Softmax.call) == methods


def test_keys_beside_other_layers_in_a_functional_model_and_for_further_calls():
    x, block = keras.Input(X.shape[1:]), Block(WAYS["Softmax"], name="block")
    y = layers.MultiHeadAttention(2, 3, dropout=0.1, name="stock")(block(x), x)
    y = block(ka.MultiHeadAttention(2, 3, name="ours")(y, y))
    weights = layers.Softmax(name="weights")(layers.Dot(2)([y, y]))
    y = layers.Dot((2, 1))([weights, y])
    y = ops.matmul(ops.softmax(layers.Dot(2)([y, y])), y)
    maps = attention_maps(keras.Model(x, y, name="model"), X)
    assert [*maps] == ["block", "stock", "ours", "block:1", "weights", "model"]
    assert_close(maps["weights"], keras.Model(x, weights)(X))


def test_one_query_with_its_keys_before_it_as_in_tensorflow_s_tutorial():
    def attend(score, values):
        return tf.reduce_sum(tf.nn.softmax(score, axis=1) * values, axis=1)

    score = normal(3, LENGTH, 1)
    maps = attention_maps(*around(attend, score, X))
    assert_close(maps["own"], softmax(score, axis=1).swapaxes(1, 2))


def test_heads_that_are_mixed_after_the_softmax_as_in_cait():
    def attend(x, score, v):
        weights = ops.transpose(ops.softmax(score), (0, 2, 3, 1)) @ normal(HEADS, HEADS)
        return mixed(ops.transpose(weights, (0, 3, 1, 2)), v)

    score = normal(3, HEADS, 7, LENGTH)
    maps = attention_maps(*around(attend, normal(3, 7, 11), score, normal(3, LENGTH, HEADS, 11)))
    assert_close(maps["own"], softmax(score))


def test_windows_in_the_batch_as_in_swin_or_on_an_axis_of_their_own():
    def attend(shape):
        def function(x):
            x = ops.reshape(x, shape)
            return ops.softmax(x @ ops.swapaxes(x, -1, -2)) @ x

        return around(function, images)

    images = normal(3, 4, HEADS, LENGTH, 7)
    expected = softmax(images @ images.swapaxes(-1, -2))
    maps = attention_maps(*attend((12, HEADS, LENGTH, 7)))
    assert_close(maps["own"], expected.reshape(12, HEADS, LENGTH, LENGTH))
    with pytest.raises(ValueError, match="attends in windows"):
        rollout(maps)
    assert_close(attention_maps(*attend(images.shape))["own"], expected)


def test_the_softmax_layer_s_mask_is_in_the_map():
    layer, mask = layers.Softmax(), np.tri(LENGTH, k=-1, dtype=bool)
    score = normal(3, LENGTH, LENGTH)
    maps = attention_maps(*around(lambda s, v: layer(s, mask=mask) @ v, score, X))
    assert_close(maps["own"], layer(score, mask=mask), 0)


def test_head_effects_says_where_no_head_can_be_silenced():
    def single(x):
        return ops.softmax(x @ ops.swapaxes(x, 1, 2)) @ x

    def normalized(layer, q, k, v):
        weights = ops.softmax(scores(q, k))
        return mixed(weights / ops.sum(weights, axis=-1, keepdims=True), v)

    model = keras.Sequential([Block(WAYS["@"], name="block"), layers.Lambda(single, name="one")])
    model(X)
    with pytest.warns(UserWarning, match=r"No head of \['one'\] can be silenced"):
        assert [*head_effects(model, X, ops.sum)] == ["block"]
    with pytest.raises(ValueError, match=r"multi-head.*No head of \['one'\]"):
        head_effects(model, X, ops.sum, layers="one")
    with pytest.raises(ValueError, match="A head of 'first' cannot be silenced"):
        head_effects(tagger(normalized), X, ops.sum)
    with pytest.raises(ValueError, match="A head of 'first' cannot be silenced"):
        head_effects(tagger(lambda _, q, k, v: mixed(ops.softmax(scores(q, k)) + 1, v)), X, ops.sum)


def test_the_monitor_reads_it_in_mixed_precision():
    model = keras.Sequential([Block(WAYS["Keras's function"], name="own", dtype="mixed_bfloat16")])
    model(X)
    assert attention_maps(model, X)["own"].dtype == "float32"
    (monitor := AttentionMonitor(X)).set_model(model)
    monitor.on_epoch_end(0, logs := {})
    assert 0 < logs["own/entropy"] < np.log(LENGTH)


def test_another_thread_s_attention_is_not_read():
    other, outputs = tagger(WAYS["@"]), []

    def meanwhile(layer, *qkv):
        thread = threading.Thread(target=lambda: outputs.append(other(X)))
        thread.start()
        thread.join()
        return WAYS["@"](layer, *qkv)

    assert [*attention_maps(tagger(meanwhile), X)] == ["first", "second"]
    assert_close(outputs, [other(X)] * 2, 0)


def test_the_map_holds_what_is_done_to_the_weights_after_the_softmax():
    by_hand.check_masking_after_the_softmax()


def test_a_sink_s_column_is_left_out_of_the_map():
    by_hand.check_sinks()


@pytest.mark.parametrize("name", by_hand.PRODUCTS)
def test_as_many_heads_as_positions(name):
    by_hand.check_equal_sizes(by_hand.PRODUCTS[name])


def test_heads_that_share_their_values_are_told_from_the_queries_by_length_or_refused():
    def attend(values, score):
        return ops.einsum("bqhk,bkd->bqhd", ops.softmax(score), values)

    score = normal(3, LENGTH, HEADS, LENGTH)
    assert_close(attention_maps(*around(attend, X, score))["own"], softmax(score).swapaxes(1, 2))
    with pytest.raises(ValueError, match=r"^The heads of 'own' share their values"):
        attention_maps(*around(attend, X, normal(3, LENGTH, LENGTH, LENGTH)))


def test_each_map_of_a_translator_is_traced_to_its_sentences():
    by_hand.check_sentences()
