"""A cache that forgets what the sliding window has left."""

import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from tests.helpers import (
    BATCH,
    WIDTH,
    assert_close,
    built,
    in_mode,
    normal,
    padding,
    with_gradients,
)

LENGTH, WINDOW = 17, 4
MASK = padding([17, 12, 15], LENGTH)[:, ::-1]
IDS = (np.arange(LENGTH) + np.arange(BATCH)[:, None]) // 7
ENDS = [2, 3, 10, 11, 12, 15, 16, 17]  # some steps are longer than the cache, and some wrap


def layer_and_input(**options):
    layer = built("multi_head_positions_tiled", sliding_window=WINDOW, **options)
    return layer, normal(BATCH, LENGTH, WIDTH)


def whole(layer, x, **kwargs):
    masks = {"query_mask": MASK, "value_mask": MASK, "segment_ids": IDS}
    return layer(x, x, use_causal_mask=True, **masks, **kwargs)


def test_weights_and_a_bias_go_by_slot_and_gradients_flow():
    (layer, x), slots = layer_and_input(), 5
    bias, slot_of = normal(1, 2, LENGTH, slots), np.arange(LENGTH) % slots
    weights = []

    def stepped(x):
        cache, outputs = layer.init_cache(BATCH, slots), []
        for part in map(slice, [0, *ENDS], ENDS):
            options = {"segment_ids": (IDS[:, part], IDS), "return_attention_scores": True}
            output, cache, new = layer.step(
                x[:, part], cache, MASK[:, part], bias[:, :, part], **options
            )
            outputs.append(output)
            weights.append(new)
        return tf.concat(outputs, axis=1)

    def at_once(x, **kwargs):
        return whole(layer, x, attention_bias=bias[..., slot_of], **kwargs)

    assert_close(*(with_gradients(f, [x], layer.weights) for f in (stepped, at_once)), 1e-4)
    expected = at_once(x, return_attention_scores=True)[1] @ np.eye(slots)[slot_of]
    assert_close(tf.concat(weights, axis=2), expected)


def test_a_compiled_loop_runs_far_past_the_cache_in_a_saved_model(tmp_path):
    layer, x = layer_and_input()[0], normal(BATCH, 200, WIDTH)

    def last(x):
        def body(t, _, cache):
            return t + 1, *layer.step(x[:, t], cache)

        start = (0, x[:, 0], layer.init_cache(BATCH, WINDOW))
        return tf.while_loop(lambda t, *_: t < 200, body, start)[1]

    root = tf.Module()
    root.last = in_mode("xla", last, [tf.TensorSpec(x.shape)])
    root.weights = [w.value for w in layer.weights]
    tf.saved_model.save(root, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close(loaded.last(x), layer(x, x, use_causal_mask=True)[:, -1])


def test_segments_without_a_window():
    layer, x = built("multi_head"), normal(BATCH, LENGTH, WIDTH)
    _, cache = layer.step(x[:, :-1], layer.init_cache(BATCH, 30), MASK[:, :-1], segment_ids=IDS)
    assert_close(layer.step(x[:, -1], cache, segment_ids=IDS)[0], whole(layer, x)[:, -1])
    with pytest.raises(ValueError, match="every position so far"):
        layer.step(x[:, -1], cache, segment_ids=IDS[:, -1:])


def test_a_cache_shorter_than_the_window_still_fills():
    layer, x = layer_and_input()
    with pytest.raises(ValueError, match="One of 4, the sliding window, never fills"):
        layer.step(x[:, :4], layer.init_cache(BATCH, WINDOW - 1))


def test_a_plain_tf_function_takes_it_without_a_warning_from_autograph(caplog):
    layer, x = layer_and_input()

    @tf.function
    def run(x):
        return layer.step(x, layer.init_cache(BATCH, WINDOW), MASK, segment_ids=IDS)[0]

    assert_close(run(x), whole(layer, x))
    assert "AutoGraph" not in caplog.text


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_positions_do_not_wrap_around(mode):
    layer, x = ka.MultiHeadAttention(2, 4, sliding_window=3, rotary_base=50.0), normal(1, 2, 5)
    expected = layer(x, x, use_causal_mask=True)
    step = in_mode(mode, layer.step)
    cache = layer.init_cache(1, 3)._replace(index=tf.constant([2**31 - 3]))
    output, cache = step(x, cache)
    assert_close(output, expected, 1e-4)
    for _ in range(2):
        if mode == "eager":
            with pytest.raises(ValueError, match="counts up to 2,147,483,647 positions"):
                step(x, cache)
        else:
            output, cache = step(x, cache)
            assert np.isnan(output).all()
    with pytest.raises(ValueError, match="`key_offset` must leave every position"):
        layer.prepare(x, key_offset=2**31 - 1)
