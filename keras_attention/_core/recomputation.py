"""Trades memory for time: the backward pass computes again what lies between some tensors."""

from collections.abc import Callable
from typing import TypeVar

from keras_attention._backend.gradients import may_be_differentiated, read_now, without_keeping
from keras_attention._backend.tensors import Tensor
from keras_attention._core.problem import Part

Given = TypeVar("Given", bound=Part)


def recomputed(function: Callable[[Given], list[Tensor]], given: Given) -> list[Tensor]:
    """`function(given)`, of which training keeps only the tensors of `given`."""
    if not may_be_differentiated(given.sources):
        return function(given)  # a SavedModel could not load a loop's custom gradient
    given = given.map(lambda x, _: read_now(x))
    return without_keeping(lambda *sources: function(given.with_sources(sources)), given.sources())
