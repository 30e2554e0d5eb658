"""Muon (Jordan et al., 2024): momentum, with each matrix's update made orthogonal."""

import math
from typing import Any

import keras
from keras import ops

MOMENTUM = 0.95
# The polynomial's slope at 0 is as steep as still leaves every singular value near 1.
QUINTIC, ROUNDS = (3.4445, -4.7750, 2.0315), 5
SIZE = 0.08  # of an update's entries, as a share of the rate, which is Adam's too


def suits(weight: Any) -> bool:
    """Whether it is the matrix of a hidden layer. Embeddings and vectors do better with Adam."""
    return "kernel" in weight.name and len(weight.shape) > 1


def as_matrix(x: Any) -> Any:
    """An attention kernel's axis of heads joins its axis of features, on whichever side."""
    splits = (math.prod(x.shape[:axis]) for axis in range(1, len(x.shape)))
    rows = min(splits, key=lambda rows: rows + math.prod(x.shape) / rows)  # the squarest
    return ops.reshape(x, (rows, -1))


def orthogonalized(x: Any) -> Any:
    """The matrix with its singular values brought near 1, by Newton and Schulz's iteration."""
    if x.shape[0] > x.shape[1]:
        return ops.transpose(orthogonalized(ops.transpose(x)))
    a, b, c = QUINTIC
    x = x / (ops.norm(x) + 1e-12)
    for _ in range(ROUNDS):
        gram = x @ ops.transpose(x)
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


class KernelMuon(keras.optimizers.Optimizer):
    """`keras.optimizers.Muon` would leave attention's kernels, which have three axes, to Adam."""

    def build(self, variables: list[Any]) -> None:
        super().build(variables)
        self.momenta = [self.add_variable_from_reference(x, "momentum") for x in variables]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        momentum = self.momenta[self._get_variable_index(variable)]
        self.assign(momentum, MOMENTUM * momentum + gradient)
        update = orthogonalized(as_matrix(gradient + MOMENTUM * momentum))  # Nesterov's
        size = learning_rate * SIZE * max(update.shape) ** 0.5
        self.assign_sub(variable, size * ops.reshape(update, variable.shape))
