"""A value that is refused eagerly gives NaN under XLA, which cannot raise."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_attention as ka
from tests.helpers import assert_close, normal

X, HEADS = tf.constant(normal(1, 4, 4)), tf.constant(normal(1, 4, 1, 4))
MASK, ADDITIVE = np.array([[1, 1, 0, 0]], "int32"), np.array([[0, 0, -9, -9]], "int32")
AT = np.arange(4, dtype="int64")[None]
LAST = 2**31 - 1
dot, rotary = ka.ScaledDotProductAttention(), ka.MultiHeadAttention(1, 2, rotary_base=9.0)
pool, linear = ka.AttentionPooling(), ka.LinearAttention(1, 2)
rnn = ka.AttentionRNN(layers.GRUCell(2), ka.LuongAttention())

OF_MASKS = {
    "attention_mask": lambda m: dot(X, X, attention_mask=m[:, None]),
    "query_mask": lambda m: dot(X, X, query_mask=m),
    "value_mask": lambda m: dot(X, X, value_mask=m),
    "prepare": lambda m: dot.attend(X, dot.prepare(X, mask=m)),
    "step": lambda m: dot.step(X, dot.init_cache(1, 4), m)[0],
    "pooling": lambda m: pool(X, mask=m),
    "linear": lambda m: linear(X, mask=m),
    "memory_mask": lambda m: rnn(X, X, memory_mask=m),
    "function": lambda m: ka.ops.dot_product_attention(HEADS, HEADS, HEADS, mask=m),
    "linear_function": lambda m: ka.ops.linear_attention(HEADS, HEADS, HEADS, mask=m)[0],
}
CASES = {
    **{name: (call, MASK, ADDITIVE, "attention_bias") for name, call in OF_MASKS.items()},
    "positions": (lambda at: rotary(X, X, positions=at), AT + LAST - 3, AT + LAST - 2, "positions"),
    "query_offset": (
        lambda offset: dot(X, X, use_causal_mask=True, query_offset=offset),
        *(np.int32(LAST - 3), np.int32(LAST - 2), "query_offset"),
    ),
    "key_offset": (
        lambda offset: rotary.attend(X, rotary.prepare(X, key_offset=offset)),
        *(np.int64(7), np.int64(2**32), "key_offset"),
    ),
    "log_decay": (
        lambda x: ka.ops.linear_attention(HEADS, HEADS, HEADS, log_decay=x)[0],
        *(-np.ones((1, 4, 1), "float32"), np.ones((1, 4, 1), "float32"), "log_decay"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_bad_value_raises_or_gives_nan(name):
    call, good, bad, word = CASES[name]
    dot(X, X), rotary(X, X)
    compiled = tf.function(call, jit_compile=True, autograph=False)
    expected = call(tf.constant(good))
    assert_close(compiled(tf.constant(good)), expected)
    assert np.isnan(compiled(tf.constant(bad))).all()
    with pytest.raises(ValueError, match=word):
        call(tf.constant(bad))
