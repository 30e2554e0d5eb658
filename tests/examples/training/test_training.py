import itertools
import re
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

from ka_examples.training import loop
from ka_examples.training.checkpoint import Checkpoint, Progress
from ka_examples.training.loop import Budget, train
from ka_examples.training.train_step import TrainStepRunner, token_loss
from tests.examples.tiny import BATCH, tiny_model
from tests.helpers import assert_close, normal

VALIDATION = tf.data.Dataset.from_tensors(BATCH)
BATCHES = tf.data.Dataset.from_tensor_slices(BATCH).repeat().batch(2)


def test_the_loss_is_keras_s_over_real_tokens():
    labels = BATCH[1]
    logits = normal(*labels.shape, 13)
    each = keras.losses.categorical_crossentropy(np.eye(13)[labels], logits, True, 0.1)
    assert_close(token_loss(labels, logits, 0.1), each.numpy()[labels != 0].sum())


def test_a_step_by_halves_is_the_step_of_the_whole_batch():
    runners = [TrainStepRunner(tiny_model(), 0.1, 0.1, xla=xla) for xla in (True, False)]
    for rows in (5, 1):  # of one row, a half is empty
        batch = tf.nest.map_structure(lambda x: x[:rows], BATCH)  # noqa: B023
        assert_close(*(runner.step(batch, 0.01, [])[0] for runner in runners))
    assert_close(*(runner.model.get_weights() for runner in runners), 1e-4)


def interrupt_step(monkeypatch, number):
    def step(self, *arguments):
        if next(iter(self.optimizers)).iterations == number - 1:
            signal.raise_signal(signal.SIGINT)
        return real(self, *arguments)

    real = TrainStepRunner.step
    monkeypatch.setattr(TrainStepRunner, "step", step)


@pytest.mark.parametrize("recipe", [{}, {"optimizer": "muon", "xla": False}], ids=["Adam", "Muon"])
@pytest.mark.sweep
def test_an_interrupted_training_ends_with_the_very_same_weights(
    recipe, tmp_path, monkeypatch, capsys
):
    budget, path = Budget(20, np.inf, 0.01, warmup_steps=3, **recipe), tmp_path / "checkpoint.npz"
    whole, resumed = tiny_model(dropout=0.3), tiny_model(dropout=0.3)
    train(whole, BATCHES, VALIDATION, budget)
    interrupt_step(monkeypatch, 6)  # the next step carries the news to any other workers
    with pytest.raises(SystemExit, match="130"):
        train(tiny_model(dropout=0.3), BATCHES, VALIDATION, budget, path)
    assert Checkpoint.from_bytes(path.read_bytes()).progress.steps == 7
    assert "Stopped after step 7. Run the same command" in capsys.readouterr().err
    assert train(resumed, BATCHES, VALIDATION, budget, path)["steps"] == 20
    assert_close(resumed.get_weights(), whole.get_weights(), 0)


def test_the_time_is_shared_across_a_stop_and_the_best_weights_are_kept(tmp_path, monkeypatch):
    model, rates = tiny_model(), []
    good = model.get_weights()

    def step(self, batch, rate, pooled):
        rates.append(rate)
        model.set_weights(good if len(rates) == 2 else [w * np.nan for w in good])
        return 0.0, (pooled[0] + 15, 0, len(rates) == 2)

    monkeypatch.setattr(TrainStepRunner, "step", step)
    monkeypatch.setattr(loop.time, "monotonic", lambda: 15.0 * len(rates))
    arguments = (BATCHES, VALIDATION, Budget(10**6, 1, 1.0, warmup_steps=2), tmp_path / "c.npz")
    with pytest.raises(SystemExit):
        train(model, *arguments)
    assert train(model, *arguments)["training_seconds"] == 60
    assert rates == [0.5, 0.75, 0.5, 0.25]
    assert_close(model.get_weights(), good, 0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "cut off"),
        (Checkpoint().to_bytes()[:-5], "cut off"),
        (Checkpoint(variables=[np.zeros(3)]).to_bytes(), "another model"),
    ],
    ids=["empty", "cut off", "foreign"],
)
def test_a_bad_checkpoint_is_refused_and_left_alone(data, message, tmp_path):
    (path := tmp_path / "checkpoint.npz").write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        train(tiny_model(), BATCHES, VALIDATION, Budget(1, 1, 1, 1), path)
    assert path.read_bytes() == data


def test_no_damaged_byte_loads_as_other_contents(tmp_path):
    model, path = keras.Sequential([keras.Input((40,)), keras.layers.Dense(30)]), tmp_path / "c.npz"
    runner = TrainStepRunner(model, 0.0, 0.0)
    state = Checkpoint(Progress(best_loss=1.0), best_weights=model.get_weights())
    loop.save(runner, state, path)
    whole, refused = path.read_bytes(), 0
    # The arrays' own headers, and zip's directory at the end. Checksums cover the rest.
    headers = [i for m in re.finditer(b"'shape'", whole) for i in range(m.end(), m.end() + 10)]
    for i, bit in itertools.product([*headers, *range(len(whole) - 250, len(whole))], (1, 2, 64)):
        path.write_bytes(whole[:i] + bytes([whole[i] ^ bit]) + whole[i + 1 :])
        try:
            assert_close(loop.restore(runner, path).best_weights, state.best_weights, 0)
        except SystemExit as stop:
            refused += "c.npz" in str(stop)
    assert refused > 500


@pytest.mark.parametrize("on_terminal", [True, False])
def test_only_a_terminal_gets_a_progress_bar(on_terminal, monkeypatch, capsys):
    monkeypatch.setattr(TrainStepRunner, "step", lambda self, batch, rate, pooled: (0.0, pooled))
    monkeypatch.setattr("sys.stderr.isatty", lambda: on_terminal)
    train(tiny_model(), BATCHES, VALIDATION, Budget(2, np.inf, 0.01, warmup_steps=1))
    said = capsys.readouterr()
    assert said.out.count("validation loss") == 2
    assert bool(re.search(r"50% .* to go", said.err)) == on_terminal
