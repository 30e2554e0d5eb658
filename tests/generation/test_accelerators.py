"""`Generator` on imitations of what a GPU or a TPU does."""

import importlib

import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from tests.generation import models
from tests.generation.models import (
    CACHE,
    PROMPTS,
    SOURCE,
    assert_same,
    by_definition,
    sharp,
    summary,
)


@pytest.mark.parametrize("bits", [10, 7], ids=["TF32", "bfloat16"])
@pytest.mark.usefixtures("uncompiled")
def test_the_cache_stays_where_products_are_rounded(bits, monkeypatch):
    def rounded(x):
        step = 1 << (23 - bits)
        return tf.bitcast((tf.bitcast(x, tf.int32) + step // 2) & -step, tf.float32)

    def matmul(a, b, *args, exact=tf.matmul, **kwargs):
        calls.append(1)
        a, b = map(tf.convert_to_tensor, (a, b))
        if a.shape[-2] == 1:  # a device multiplies by a vector in another way, and in full
            return exact(a, b, *args, **kwargs)
        return exact(rounded(a), rounded(b), *args, **kwargs)

    calls, model = [], sharp(models.ours())
    monkeypatch.setattr(tf, "matmul", matmul)
    generator = ka.Generator(model, None)
    assert generator(PROMPTS, 6).lengths.numpy().tolist() == [6] * 3
    assert calls
    ways, ran_again = summary(generator)
    assert (ways["first"], ways["second"], ran_again) == (CACHE, CACHE, False)


def test_cudnn_never_gets_a_mask_that_it_refuses(monkeypatch, tmp_path):
    def cudnn(inputs, *args):
        calls.append(1)
        for mask in (x for x in args if tf.is_tensor(x) and x.dtype == tf.bool):
            rnn._assert_valid_mask(mask)
        raise NotImplementedError  # for which Keras runs its own loop

    calls, rnn = [], importlib.import_module("keras.src.backend.tensorflow.rnn")
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    monkeypatch.setattr(rnn, "_cudnn_gru", cudnn)
    monkeypatch.setattr(rnn, "_cudnn_lstm", cudnn)
    model, inputs = sharp(models.recurrent()), [SOURCE, np.ones((3, 1), "int32")]
    assert not model.get_layer("gru").supports_jit
    expected = by_definition(model, inputs, 1, 4)
    calls.clear()
    generator = ka.Generator(model, None)
    assert_same(generator(inputs, 4), expected)
    assert calls  # the encoder, which has no mask, still takes it
    calls.clear()
    generator.export(tmp_path, 4)
    assert not calls
