"""The recurrent models on a mocked GPU, where Keras gives a GRU to cuDNN."""

import numpy as np
import pytest
import tensorflow as tf
from keras.src.backend.tensorflow import rnn

import keras_attention as ka
from ka_examples.data.batching import MATRIX
from ka_examples.models import recurrent
from ka_examples.models.decoding import Decoder
from ka_examples.training.train_step import TrainStepRunner, supports_xla, token_loss
from tests.examples.tiny import BATCH, tiny_model
from tests.helpers import assert_close

pytestmark = pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="A real GPU.")


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)


@pytest.fixture
def cudnn_masks(gpu, monkeypatch):
    """Lists the masks that cuDNN gets, by an operation that XLA cannot compile either."""
    masks = []

    def cudnn_gru(inputs, state, kernel, recurrent_kernel, bias, mask, *_):
        tf.numpy_function(masks.append, [mask], [])
        rnn._assert_valid_mask(mask)
        raise NotImplementedError  # Keras's own loop then computes the numbers.

    monkeypatch.setattr(rnn, "_cudnn_gru", cudnn_gru)
    return masks


def build(attention=None, bidirectional=True):
    return recurrent.build(13, attention, width=4, units=4, dropout=0, bidirectional=bidirectional)


def test_only_a_model_with_a_gru_does_without_xla_and_only_on_a_gpu(request):
    assert supports_xla(build())
    request.getfixturevalue("gpu")
    assert supports_xla(tiny_model())
    assert not supports_xla(build(bidirectional=False))
    assert not supports_xla(build(ka.BahdanauAttention(3)))  # Its GRUs are inside another layer.


def test_training_gives_cudnn_whole_batches_with_no_empty_row(cudnn_masks):
    model = build(ka.BahdanauAttention(3))
    runner = TrainStepRunner(model, weight_decay=0.0, smoothing=0.0)
    # Several replicas add a row of padding like this one, to make their shares equal.
    filled = tf.nest.map_structure(lambda x: np.pad(x, ((0, 1), (0, 0))), BATCH)
    inputs, labels = BATCH
    expected = token_loss(labels, model(inputs), 0.0) / np.count_nonzero(labels)
    cudnn_masks.clear()
    assert_close(runner.step(filled, 0.01, [])[0], expected)
    assert [x.sum(axis=1).tolist() for x in cudnn_masks] == [[3, 1, 4, 2, 4, 4]] * 2  # two ways
    assert runner.step(filled, 0.01, [])[0] < expected


def test_a_search_that_is_traced_on_a_gpu_runs_on_a_cpu(gpu):
    model, source = build(), tf.constant([[4, 5, 0], [0, 4, 5], [0, 0, 0]])
    with pytest.raises(tf.errors.OpError, match="CudnnRNN"):  # This machine has no such kernel.
        tf.function(model, autograph=False)((source[:1], source[:1]))
    ids = tf.function(Decoder(model, 1, 2).__call__, [MATRIX], autograph=False)(source).ids.numpy()
    assert ids[0].tolist() == ids[1].tolist()
    assert ids[2, 0] == 2
