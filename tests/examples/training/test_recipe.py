"""How the translator is trained: its optimizer, and the settings that follow the machine."""

import keras
import numpy as np
import pytest

from ka_examples.training import muon, speed
from ka_examples.training.settings import for_corpus
from ka_examples.training.train_step import optimizers_for
from tests.examples.tiny import tiny_model
from tests.helpers import assert_close, normal

CORPUS = [("a" * 60, "b" * 70)] * 29_000


@pytest.mark.parametrize("shape", [(7, 19), (19, 7)])
def test_an_orthogonalized_matrix_keeps_its_singular_vectors(shape):
    left, _, right = np.linalg.svd(matrix := normal(*shape), full_matrices=False)
    between = left.T @ np.asarray(muon.orthogonalized(100 * matrix)) @ right.T
    assert_close(between, np.diag(values := np.diag(between)), 1e-4)
    assert np.all((values > 0.65) & (values < 1.25))


@pytest.mark.parametrize(("shape", "matrix"), [((12, 3, 4), (12, 12)), ((3, 4, 12), (12, 12))])
def test_muon_moves_an_attention_kernel_as_keras_s_moves_its_matrix(shape, matrix):
    kernel, flat = (keras.Variable(normal(*shape).reshape(x)) for x in (shape, matrix))
    ours, theirs = (
        muon.KernelMuon(0.1),
        keras.optimizers.Muon(0.1, weight_decay=0.0, rms_rate=muon.SIZE),
    )
    for seed in range(3):
        gradient = normal(*shape, seed=seed + 1)
        ours.apply([keras.ops.array(gradient)], [kernel])
        theirs.apply([keras.ops.array(gradient.reshape(matrix))], [flat])
    assert_close(kernel.numpy().reshape(matrix), flat.numpy(), 1e-4)


def test_embeddings_and_biases_are_left_to_adam():
    weights = tiny_model().trainable_weights
    shares = optimizers_for(weights, 0.0, "muon").items()
    names = {type(x).__name__: [weights[i].name for i in indices] for x, indices in shares}
    assert names == {"Adam": ["embeddings", "bias"], "KernelMuon": ["kernel"] * 5}


def test_a_faster_machine_is_planned_for_as_more_time_would_be():
    def plan(minutes, operations):
        settings = for_corpus(CORPUS, "transformer", minutes, speed.Speed(operations))
        return settings.dropout, settings.tokens_per_batch, settings.budget.warmup_steps

    assert plan(15, 2e11) == plan(30, 1e11)
    assert all(np.greater(plan(15, 2e11), plan(15, 1e11)))


def test_the_speed_is_that_of_the_fastest_trial(monkeypatch):
    def repeat(trial, **_):
        assert trial() == 1 + 2  # two matrices, of ones and of twos, times identities
        return [4.0, 0.5, 2.0]

    monkeypatch.setattr(speed.timeit, "repeat", repeat)
    assert speed.measure().operations == 16 * (2 * 1024 * 256 * 256) / 0.5
