"""The export of a `Stepper`, whose signatures a program on a device is written against."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_attention as ka
from tests.released.models import WIDTH, inputs

CUTS, MAX_LENGTH = [1, 4], 8


def model():
    """It has a cache of each kind. Add another model for more; never change this one."""
    signal = keras.Input((None, WIDTH), name="signal")
    x = layers.Conv1D(4, 2, padding="causal", name="convolution")(signal)
    x = ka.MultiHeadAttention(2, 2, name="attention")(x, x, use_causal_mask=True)
    x = ka.LinearAttention(2, 2, name="linear")(x)
    return keras.Model(signal, layers.GRU(3, return_sequences=True, name="gru")(x))


def export(model, path):
    ka.Stepper(model).export(path, MAX_LENGTH)


def signatures(path):
    """The name, dtype and shape of each input and output.

    `batch_size` only has to take a scalar, as a server may also give it a batch axis.
    """

    def shape(name, x):
        return (x.shape.with_rank(0) if name == "batch_size" else x.shape).as_list()

    def described(tensors):
        return {name: (x.dtype, shape(name, x)) for name, x in tensors.items()}

    return {
        name: [described(x.structured_input_signature[1]), described(x.structured_outputs)]
        for name, x in tf.saved_model.load(str(path)).signatures.items()
    }


def outputs(path):
    """As the manual says to run it."""
    saved, signal, found = tf.saved_model.load(str(path)), inputs()[1], []
    cache = saved.signatures["init_cache"](batch_size=len(signal))
    for chunk in np.split(signal, CUTS, axis=1):
        result = saved.signatures["step"](signal=chunk, **cache)
        cache = {name: result[f"next_{name}"] for name in cache}
        found.append(result["output_0"])
    return np.concatenate(found, axis=1)
