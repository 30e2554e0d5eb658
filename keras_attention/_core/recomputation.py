"""Trades memory for time: the backward pass computes again what lies between some tensors."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras

from keras_attention._backend.modes import is_taped, on_tensorflow, tf
from keras_attention._backend.tensors import Tensor
from keras_attention._core.problem import Part

Given = TypeVar("Given", bound=Part)


def recomputed(function: Callable[[Given], list[Tensor]], given: Given) -> list[Tensor]:
    """`function(given)`, of which training keeps only the tensors of `given`."""
    if on_tensorflow() and not is_taped():
        return function(given)  # a SavedModel could not load a loop's custom gradient
    if keras.backend.backend() == "numpy":
        return function(given)  # which has no backward pass
    read = tf.convert_to_tensor if on_tensorflow() else keras.ops.convert_to_tensor
    given = given.map(lambda x, _: read(x))

    def run(*sources: Tensor) -> list[Tensor]:
        return function(given.with_sources(sources))

    if not on_tensorflow():
        return list(keras.remat(run)(*given.sources()))

    # Not `tf.recompute_grad`, which has no second derivative.
    @tf.custom_gradient
    def forgetful(*sources: Tensor) -> tuple[list[Tensor], Any]:
        return run(*sources), lambda *upstream: pull_back(run, sources, upstream)

    return list(forgetful(*given.sources()))


def pull_back(
    function: Callable[..., list[Tensor]], sources: Sequence[Tensor], upstream: Sequence[Tensor]
) -> list[Tensor]:
    """The gradients of `function(*sources)`, by TensorFlow's automatic differentiation."""
    # In a loop these are tensors of another graph, whose gradients a tape would lose.
    sources = [tf.identity(x) for x in sources]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        results = function(*sources)
    found = tape.gradient(results, sources, list(upstream), unconnected_gradients="zero")
    return [tf.convert_to_tensor(x) for x in found]
