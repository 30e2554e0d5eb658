"""A refusal has the argument, the rule and what was received."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_attention as ka
from tests.helpers import QUERY_KEY_LAYERS, built, normal, sequences


def block(**options):
    return ka.TransformerBlock(ka.LuongAttention(), **options)


@pytest.mark.parametrize(
    ("make", "argument", "values"),
    [
        (ka.ScaledDotProductAttention, "scale", [0, -1.0, "auto", None, float("nan")]),
        (ka.ScaledDotProductAttention, "dropout", [1.0, -0.1, "0.1", True]),
        (ka.ScaledDotProductAttention, "soft_cap", [0, float("inf")]),
        (ka.ScaledDotProductAttention, "sliding_window", [0, 2.5]),
        (ka.ScaledDotProductAttention, "implementation", ["flash", None]),
        (ka.LuongAttention, "seed", [1.5]),
        (ka.BahdanauAttention, "units", [0, 2.0, None, True]),
        (ka.AttentionPooling, "units", [-1]),
        (ka.HashedDropout, "rate", [1]),
        (ka.LearnedPositions, "max_length", [0, None, 2.0]),
        (ka.SinusoidalPositions, "base", [0, "10000"]),
        (ka.TransformerBlock, "attention", [4, layers.MultiHeadAttention(2, 2), ka.LuongAttention]),
        (block, "cross_attention", [True, ka.LinearAttention(2, 2)]),
        (block, "hidden_dim", [0, 2.5]),
        (block, "norm", ["batch", None]),
        (block, "dropout", [1.0]),
        (lambda **kw: ka.TransformerBlock(ka.LinearAttention(2, 2), **kw), "causal", [False]),
        (lambda **kw: ka.TransformerBlock(ka.MultiHeadAttention(2, **kw)), "keras_masks", [True]),
        (lambda **kw: ka.MultiHeadAttention(key_dim=2, **kw), "num_heads", [0]),
        (lambda **kw: ka.MultiHeadAttention(2, rotary_base=10.0, **kw), "key_dim", [3]),
        (lambda **kw: ka.MultiHeadAttention(4, 2, **kw), "num_key_value_heads", [3, 8]),
        (lambda **kw: ka.MultiHeadAttention(4, 2, **kw), "output_shape", [0, (2, None)]),
        (lambda **kw: ka.MultiHeadAttention(4, 2, **kw), "qk_norm", ["yes"]),
        (
            lambda **kw: ka.AttentionRNN(attention=ka.LuongAttention(), **kw),
            "cell",
            [layers.GRU(2), 64, []],
        ),
        (lambda **kw: ka.AttentionRNN(layers.GRUCell(2), **kw), "attention", [layers.Attention()]),
    ],
)
def test_bad_arguments(make, argument, values):
    for value in values:
        with pytest.raises(ValueError, match=f"`{argument}` must .* Received: {argument}="):
            make(**{argument: value})


BAD_CALLS = [
    ({"attention_mask": np.where(normal(3, 5, 7) > 0, 0, -np.inf)}, "attention_bias"),
    ({"value_mask": np.ones((3, 7), "float32")}, "must be boolean or integer"),
    ({"attention_mask": np.ones((3, 7), bool)}, "value_mask"),
    ({"attention_bias": normal(5, 7)}, "rank 2 is ambiguous"),
    ({"attention_bias": np.ones((3, 1, 5, 7), bool)}, "pass a mask as `attention_mask`"),
    ({"attention_mask": np.ones((3, 7, 5), bool)}, r"here \(3, 5, 7\)"),
    ({"attention_mask": np.ones((3, 9, 5, 7), bool)}, "any axis may be 1"),
    ({"query_mask": np.ones((3, 7), bool)}, r"`query_mask` must .* shape \(3, 5\)"),
    ({"key_mask": np.ones((3, 1, 7), bool)}, "`key_mask` must"),
    ({"query": normal(3, 2, 2, 11)}, "Reshape"),
    ({"value": normal(3, 11)}, r"`value` must have shape \(batch, length, width\)"),
    ({"key": normal(3, 6, 11)}, "`key` must have the length of `value`"),
    ({"query": normal(2, 5, 11)}, "batch size"),
    ({"query": normal(3, 5, 12)}, "the width that the layer was built for, 11"),
    ({"query": normal(3, 11), "use_causal_mask": True}, "`query_offset` must give"),
    ({"query_offset": -1}, "`query_offset` must"),
    ({"query_offset": np.zeros(3, "float32")}, "`query_offset` must"),
    ({"query_offset": np.zeros(2, "int32")}, "`query_offset` must"),
]


@pytest.mark.parametrize("name", QUERY_KEY_LAYERS)
@pytest.mark.parametrize("symbolic", [False, True])
def test_bad_calls(name, symbolic):
    layer = built(name)
    for change, message in BAD_CALLS:
        arguments = dict(zip(("query", "value"), sequences(), strict=True)) | change
        if symbolic:
            arguments = {
                key: keras.KerasTensor(x.shape, x.dtype.name) if isinstance(x, np.ndarray) else x
                for key, x in arguments.items()
            }
        with pytest.raises(ValueError, match=message):
            layer(**arguments)


def test_bad_calls_of_particular_layers():
    query, value = sequences()
    rnn = ka.AttentionRNN(layers.LSTMCell(4), ka.LuongAttention())
    decoder = block(cross_attention=ka.LuongAttention())
    for call, message in [
        (lambda: built("multi_head")(query, value, attention_bias=normal(2, 5, 7)), "rank 3"),
        (lambda: built("multi_head_options")(query[:, 0], value), "query_offset"),
        (lambda: built("dot")([query, value]), r"layer\(query, value\)"),
        (lambda: built("dot")(query, key=query), "no `value`"),
        (lambda: built("dot")(query, mask=query[..., 0] > 0, value_mask=True), "one padding mask"),
        (lambda: ka.MultiHeadAttention(2)(query), "divide the query's width, 11, unless"),
        (lambda: ka.MultiHeadAttention(1, rotary_base=9.0)(query), "`key_dim` must be even"),
        (lambda: block()(query, value), "`memory` must be given if .* and only then"),
        (lambda: decoder(query), "`memory` must be given"),
        (lambda: decoder(query, value, segment_ids=np.zeros((3, 5), int)), "the pair"),
        (lambda: decoder(query, value, memory_mask=np.ones((3, 5), bool)), "`memory_mask` must"),
        (lambda: block(cross_attention=ka.LuongAttention())(query, value[..., :4]), r"Dense\(11\)"),
        (lambda: ka.TransformerBlock(ka.MultiHeadAttention(1, output_shape=4))(query), "Leave out"),
        (lambda: ka.SinusoidalPositions()(np.ones((2, 5), int)), "batch, length, width"),
        (lambda: ka.LearnedPositions(4)(query), "has 4 positions, and a text is longer"),
        (lambda: built("dot").attend(query, value), "result of `prepare`"),
        (lambda: built("multi_head").step(query, None), "result of `init_cache`"),
        (lambda: ka.ScaledDotProductAttention()(query, value[..., :4]), "LuongAttention"),
        (lambda: ka.LuongAttention()(keras.Input((5, None)), keras.Input((7, 3))), "known width"),
        (lambda: ka.AttentionPooling()(normal(2, 5)), "batch, length, width"),
        (lambda: ka.AttentionPooling()(query, mask=np.ones((3, 5))), "boolean or integer"),
        (lambda: rnn(query, value, [normal(3, 4)]), r"shapes \[\(3, 4\), \(3, 4\)\]"),
        (lambda: rnn(query, value, memory_mask=np.ones((3, 5), bool)), "`memory_mask` must"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("keras_masks", [False, True])
@pytest.mark.parametrize(
    ("name", "dense"),
    [
        ("attention_mask", np.ones((2, 3, 3), bool)),
        ("value_mask", np.ones((2, 3), bool)),
        ("attention_bias", np.ones((2, 1, 3, 3), "float32")),
        ("segment_ids", np.ones((2, 3), "int32")),
    ],
)
def test_a_sparse_mask_is_refused_in_words(name, dense, keras_masks):
    layer, x = ka.MultiHeadAttention(2, 4, keras_masks=keras_masks), np.ones((2, 3, 5))
    with pytest.raises(ValueError, match="must be dense: convert yours"):
        layer(x, x, **{name: tf.sparse.from_dense(dense)})
