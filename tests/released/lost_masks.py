"""Models that read their padding in 0.3.0. With that release installed, this file saves them."""

import json
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_attention as ka

FOLDER = Path(__file__).parent / "lost-masks-0.3.0"
TEXT, PADDED = np.array([[3, 4, 5]], "int32"), np.array([[3, 4, 5, 0, 0, 0]], "int32")


@keras.saving.register_keras_serializable(package="released")
class TwoAttentions(layers.Layer):
    """Loading makes its layers anew, so their configs are not in the file."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = ka.MultiHeadAttention(2, 2), ka.MultiHeadAttention(2, 2)

    def build(self, shape):
        for layer in (self.first, self.second):
            layer.build(shape, shape)

    def call(self, x):
        x = x + self.first(x, x)
        return self.second(x, x)[:, 0]


def both_ways():
    return layers.Bidirectional(layers.LSTM(2, return_sequences=True))


def functional(ids, x):
    memory = both_ways()(both_ways()(x))
    memory = memory + ka.MultiHeadAttention(2, 2)(memory, memory)
    decoded = ka.AttentionRNN(layers.GRUCell(2), ka.BahdanauAttention(2))(2 * x, memory)
    return keras.Model(ids, ka.AttentionPooling()(ka.LinearAttention(2, 2)(decoded)))


if __name__ == "__main__":
    assert ka.__version__ == "0.3.0"
    random, expected = np.random.default_rng(1), {}
    ids, embed = keras.Input((None,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True)
    for name, model in {
        "functional": functional(ids, embed(ids)),
        "sequential": keras.Sequential([ids, embed, both_ways(), ka.AttentionPooling()]),
        "block": keras.Sequential([ids, embed, TwoAttentions()]),
    }.items():
        model.set_weights([random.normal(0, 0.6, x.shape) for x in model.get_weights()])
        model.save(FOLDER / f"{name}.keras")
        results = {"padded": model(PADDED), "alone": model(TEXT)}
        expected[name] = {key: np.asarray(x, float).round(7).tolist() for key, x in results.items()}
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")
