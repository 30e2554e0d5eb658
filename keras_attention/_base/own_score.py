"""Wraps a user's `score` or `score_heads`, so that the kernels can compute it tile by tile."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from keras import ops

from keras_attention._arguments.checks import refuse_shape
from keras_attention._backend.compiling import right_now
from keras_attention._backend.devices import device_rounding
from keras_attention._backend.gradients import pull_back
from keras_attention._backend.modes import on_tensorflow
from keras_attention._backend.tensors import Tensor, dtype_of, is_floating, same_shape, wide_dtype
from keras_attention._core.heads import one_head
from keras_attention._core.problem import WHOLE, Score, tensor
from keras_attention._core.substitution import CurrentWeights, substituted

Method = TypeVar("Method", bound=Callable[..., Tensor])


def computed_by(make: Callable[[Any], Score]) -> Callable[[Method], Method]:
    """Marks a `score_heads` as equal to `make(layer)`, a built-in score that kernels run faster.

    The mark is on the method, so a subclass's override does not inherit it.
    """

    def mark(score_heads: Method) -> Method:
        vars(score_heads)["make_score"] = make
        return score_heads

    return mark


def overrides(layer: Any, method: str) -> bool:
    """Whether the layer's class defines the method anew, below the class that introduced it."""
    return sum(method in vars(kind) for kind in type(layer).__mro__) > 1


def score_of(layer: Any) -> Score:
    if overrides(layer, "score"):
        return OwnScore(CurrentWeights(layer.weights), None, layer, "score")
    make: Callable[[Any], Score] | None = getattr(layer.score_heads, "make_score", None)
    return make(layer) if make else OwnScore(CurrentWeights(layer.weights), None, layer)


@dataclass(frozen=True)
class OwnScore(Score):
    TILE = (128, 128, 2**19)
    calls_a_layer = True
    weights: tuple[Tensor, ...] = tensor(WHOLE)
    factor: Tensor | None = tensor(WHOLE)
    layer: Any = None
    name: str = "score_heads"  # of the layer's method; `score` has no heads axis

    def __call__(self, query: Tensor, key: Tensor) -> Tensor:
        expected, axes = (*query.shape[:3], key.shape[2]), "batch, heads, queries, keys"
        with substituted(self.layer, self.weights):
            if self.name == "score_heads":
                group = query.shape[1] // key.shape[1]
                key = key if group == 1 else ops.repeat(key, group, axis=1)
                scores = self.layer.score_heads(query, key)
            else:
                scores = self.layer.score(ops.squeeze(query, 1), ops.squeeze(key, 1))
                expected, axes = (expected[0], *expected[2:]), "batch, queries, keys"
        if not same_shape(tuple(scores.shape), expected):
            rule = f"have shape ({axes}), here {expected}"
            refuse_shape(f"{self.name}(query, key)", rule, scores.shape)
        scores = ops.cast(scores if len(expected) == 4 else one_head(scores), dtype_of(query))
        return scores if self.factor is None else scores * self.factor

    def scaled(self, query: Tensor, factor: Tensor) -> tuple[Score, Tensor]:
        return replace(self, factor=ops.convert_to_tensor(factor, dtype_of(query))), query

    def numbers_per_pair(self, width: int) -> int:
        return width  # as if it formed every pair of vectors

    def check_it_can_be_tiled(self, heads: int, query_width: int, key_width: int) -> None:
        """Raises unless the score works on a tile: a slice of the inputs, padded with zeros."""
        if not on_tensorflow():
            return
        random, dtype = np.random.default_rng(0), wide_dtype(self.layer.compute_dtype)
        with right_now():
            # The weights are random here, as one that starts at zero would hide what it multiplies.
            weights = (
                ops.cast(random.uniform(0.1, 0.5, w.shape), w.dtype) if is_floating(w) else w + 0
                for w in self.layer.weights
            )
            score = replace(self, weights=tuple(weights))
            query, key = (
                ops.cast(random.normal(size=(2, heads, *shape)), dtype)
                for shape in ((5, query_width), (7, key_width))
            )
            whole, part = score(query, key)[1:, :, 2:, 3:], score(query[1:, :, 2:], key[1:, :, 3:])
            tolerance = max(device_rounding(), 1e-4 if self.layer.compute_dtype == dtype else 5e-2)
            if not np.abs(whole - part).max() <= tolerance * np.abs(whole).max():
                self._refuse("depends on other queries, keys or examples, or on their places")
            scores = score(*(zeros := [ops.zeros_like(query), ops.zeros_like(key)]))
            gradients = pull_back(lambda *x: [score(*x)], zeros, [ops.ones_like(scores)])
            if not all(np.isfinite(x).all() for x in (scores, *gradients)):
                self._refuse("or its gradient is not finite for vectors of zeros")

    def _refuse(self, reason: str) -> None:
        raise ValueError(
            f"{type(self.layer).__name__}.{self.name} {reason}, so it cannot be computed a tile at "
            'a time. Use `implementation="plain"`.'
        )
