"""The models whose saved files each release commits. Add to them; never change one."""

import functools
import json
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_attention as ka
from tests.helpers import takes_one_input

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/signatures.json"))
WIDTH = 6
LINEAR = {"rope_type": "linear", "factor": 2.0}
LAYERS = {
    "dot": lambda: ka.ScaledDotProductAttention(scale="learned", soft_cap=2.0, sliding_window=3),
    "multi_head": lambda: ka.MultiHeadAttention(2, 3, 5, dropout=0.1),
    "multi_head_options": lambda: ka.MultiHeadAttention(
        4, 4, scale="learned", num_key_value_heads=2, rotary_base=100.0, qk_norm=True
    ),
    "bahdanau": lambda: ka.BahdanauAttention(5, scale="learned"),
    "luong": lambda: ka.LuongAttention(scale=0.5),
    "pooling": lambda: ka.AttentionPooling(5),
    "rnn": lambda: decoder(ka.BahdanauAttention(5)),
    "rnn_feeding": lambda: ka.AttentionRNN(
        [layers.GRUCell(3), layers.LSTMCell(4)], ka.MultiHeadAttention(2, 3), input_feeding=True
    ),
    "dropout": lambda: ka.HashedDropout(0.1),
    "positions": lambda: ka.MultiHeadAttention(
        2,
        6,
        position_bias=[ka.ALiBi(2), ka.RelativeBias(2, 8, 5)],
        rotary=ka.Rotary(50.0, width=4, interleaved=True, scaling=LINEAR),
    ),
    "gated": lambda: ka.MultiHeadAttention(2, 3, use_gate=True, keras_masks=True),
    "converted_groups": lambda: converted(layers.GroupQueryAttention(3, 4, 2)),
    "rnn_location": lambda: decoder(ka.LocationSensitiveAttention(5, filters=2, kernel_size=3)),
    "rnn_monotonic": lambda: decoder(ka.MonotonicAttention(5, hard=False)),
    "rnn_stepwise": lambda: decoder(ka.MonotonicAttention(5, stepwise=True)),
    "rnn_coverage": lambda: decoder(ka.CoverageAttention(5, loss_weight=0.5)),
    "linear": lambda: ka.LinearAttention(4, 3, 5, num_key_heads=2),
    "linear_channels": lambda: ka.LinearAttention(2, 3, decay="channel", delta_rule=False),
    "latent": lambda: ka.LatentAttention(2, 3, latent_dim=5, rotary_dim=4, query_latent_dim=4),
    "sinks": lambda: ka.MultiHeadAttention(
        2,
        6,
        scale="learned",
        rotary=ka.Rotary(50.0, sections=(1, 2)),
        qk_norm=True,
        qk_norm_epsilon=0.1,
        use_sinks=True,
    ),
    "block": lambda: ka.TransformerBlock(ka.MultiHeadAttention(2), dropout=0.1),
    "block_decoder": lambda: ka.TransformerBlock(
        ka.MultiHeadAttention(3),
        5,
        cross_attention=ka.MultiHeadAttention(2),
        activation="silu",
        gated=True,
        norm="rms",
        norm_first=False,
        use_bias=False,
    ),
    "sinusoidal_positions": lambda: ka.SinusoidalPositions(50.0),
    "learned_positions": lambda: ka.LearnedPositions(20),
}


def converted(layer):
    layer.build(*[(None, None, WIDTH)] * 2)
    return ka.convert(layer)


def decoder(attention):
    return ka.AttentionRNN(layers.GRUCell(4), attention)


def build(layer, batch=None, queries=None, keys=None):
    """A model of (query, value) around `layer`. Vectors of zeros are padding."""
    inputs = [
        keras.Input((length, WIDTH), batch, name=name)
        for name, length in (("query", queries), ("value", keys))
    ]
    query, value = (layers.Masking()(x) for x in inputs)
    if takes_one_input(layer):
        joined = layers.Concatenate(axis=1)([query, value])
        gap_is_meant = {} if isinstance(layer, ka.HashedDropout) else {"mask": joined._keras_mask}
        return keras.Model(inputs, layer(joined, **gap_is_meant))
    causal = {"use_causal_mask": True} if isinstance(layer, ka.AttentionBase) else {}
    return keras.Model(inputs, layer(query, value, **causal))


@keras.saving.register_keras_serializable(package="released")
class OwnMechanism(ka.AttentionBase):
    """A user's layer, of which the base class saves the options, the scale and the sinks."""

    def __init__(self, num_heads, **kwargs):
        super().__init__(num_heads=num_heads, **kwargs)
        self.to_query = layers.EinsumDense("bqd,dhw->bhqw", (num_heads, None, WIDTH // num_heads))

    def project_query(self, query, positions):
        return self.to_query(query)


def of_functions():
    """`ka.ops` on a `keras.Input` leaves nodes in the saved file."""
    query, value = (keras.Input((None, WIDTH), name=name) for name in ("query", "value"))
    q, k = (layers.EinsumDense("bld,dhw->blhw", (None, 2, 3))(x) for x in (query, value))
    x = ka.ops.dot_product_attention(q, k, k, scale=2.0, is_causal=True, sliding_window=3)
    beta = keras.ops.sigmoid(keras.ops.sum(q, axis=-1))
    x, _ = ka.ops.linear_attention(q, x, x, beta=beta, delta_rule=True)
    return keras.Model([query, value], x)


def of_layer(name):
    return build(LAYERS[name]())


MODELS = {
    **{name: functools.partial(of_layer, name) for name in LAYERS},
    "own_mechanism": lambda: build(OwnMechanism(2, scale="learned", use_sinks=True)),
    "functions": of_functions,
    "quantized": functools.partial(of_layer, "multi_head"),  # `record.py` quantizes it
}


def inputs(batch=3, queries=5, keys=7):
    """Made with no random generator, whose stream could change. The last row has no key."""
    query, value = (
        np.sin(np.arange(batch * n * WIDTH) ** 2 + n).reshape(batch, n, WIDTH).astype("float32")
        for n in (queries, keys)
    )
    query[0, 2:] = value[0, 3:] = value[-1] = 0
    return [query, value]


def expected(release):
    return json.loads((release / "expected.json").read_text(encoding="utf-8"))
