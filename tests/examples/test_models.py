import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attention as ka
from data.batching import Batcher
from models import recurrent, transformer
from models.decoding import FAMILIES, generate
from support.training import Budget, Schedule, TokenLoss
from tests.helpers import assert_close, normal

MODELS = {
    "bahdanau": lambda: recurrent.build(13, ka.BahdanauAttention(5), width=6, units=8, dropout=0.1),
    "fixed": lambda: recurrent.build(13, None, width=6, units=8, dropout=0.1),
    "transformer": lambda: transformer.build(
        13, width=8, depth=2, heads=2, dropout=0.1, scale=True
    ),
}
SOURCE = tf.constant([[4, 5, 6, 7], [8, 9, 0, 0], [0, 0, 0, 0]])
TARGET = tf.constant([[1, 5, 3], [1, 12, 4], [1, 7, 7]])


@pytest.mark.parametrize("name", MODELS)
def test_decoding_step_by_step_equals_the_model_and_padding_changes_nothing(name):
    model = MODELS[name]()
    expected = model((SOURCE, TARGET))
    assert_close(expected[1:2], model((SOURCE[1:2, :2], TARGET[1:2])), 1e-4)
    step, state, constants = FAMILIES[model.name].start(model, SOURCE, 3)
    for t in range(3):
        logits, state = step(TARGET[:, t], state, constants)
        assert_close(logits, expected[:, t], 1e-4)


@pytest.mark.parametrize("beam_size", [1, 3])
def test_a_row_s_limit_is_its_own(beam_size):
    result = generate(MODELS["fixed"](), SOURCE, 1, 2, beam_size)
    assert np.all(result.lengths <= [18, 14, 1])
    assert np.all(result.ids[1, 13:] == 2)


def test_the_loss_is_keras_s_over_real_tokens():
    logits, labels = normal(3, 4, 13), SOURCE.numpy()
    each = keras.losses.categorical_crossentropy(np.eye(13)[labels], logits, True, 0.1)
    assert_close(TokenLoss(0.1)(labels, logits), each.numpy()[labels != 0].mean())


def test_the_schedule_ends_with_the_time_and_keeps_the_best_weights(monkeypatch):
    model = MODELS["fixed"]()
    model.compile("adam")
    validation = Batcher(1, 2, 100, 1).once([[4, 5]], [[6]])
    schedule = Schedule(
        Budget(10**6, minutes=1, learning_rate=1.0, warmup_steps=2), validation, TokenLoss(0)
    )
    schedule.set_model(model)
    monkeypatch.setattr(Schedule, "seconds", property(lambda self: 15.0 * self.steps))
    good, rates = model.get_weights(), []
    schedule.on_train_begin()
    model.stop_training = False
    while not model.stop_training:
        schedule.on_train_batch_begin(0)
        rates.append(float(model.optimizer.learning_rate.numpy()))
        model.set_weights(good if len(rates) == 2 else [w * np.nan for w in good])
        schedule.on_train_batch_end(0, {"loss": 0.0})
    schedule.on_train_end()
    assert rates == [0.5, 0.75, 0.5, 0.25]
    assert_close(model.get_weights(), good, 0)
