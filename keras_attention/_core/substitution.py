"""Runs a layer's code on other values of its weights, which is how a kernel differentiates it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_attention._backend.tensors import Tensor


class CurrentWeights(tuple[Tensor, ...]):
    """A layer's weights themselves, as they are now. A kernel replaces them by tensors."""


@contextlib.contextmanager
def substituted(layer: Any, values: Sequence[Tensor]) -> Iterator[None]:
    """Inside, `layer.weights` read as `values`."""
    if isinstance(values, CurrentWeights):
        yield
        return
    pairs = list(zip(layer.weights, values, strict=True))
    with keras.StatelessScope(pairs, collect_losses=True, initialize_variables=False) as scope:
        before = dict(scope.state_mapping)
        yield
    if scope.losses or any(x is not before.get(key) for key, x in scope.state_mapping.items()):
        raise ValueError(
            f"'{layer.name}' draws random numbers, updates a variable or adds a loss. That code is "
            'run again in the backward pass, and for every tile: use `implementation="plain"`.'
        )
