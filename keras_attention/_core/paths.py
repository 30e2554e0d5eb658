"""The choice between the plain and the tiled path."""

from keras import ops

from keras_attention._core.problem import Problem
from keras_attention._core.scores import pair_scores
from keras_attention._core.tensorflow_ops import on_tensorflow
from keras_attention._core.tensors import Tensor
from keras_attention._core.tiled.kernel import tiled_mix
from keras_attention._core.weights import weigh_and_mix

IMPLEMENTATIONS = ("auto", "plain", "tiled")


def plain(problem: Problem) -> tuple[Tensor, Tensor]:
    query, key, value, vector, *rest = problem
    return weigh_and_mix(pair_scores(query, key, vector), value, *rest)  # type: ignore[arg-type]


def attend(problem: Problem, implementation: str) -> tuple[Tensor, Tensor | None]:
    """The mix, and the weights if `implementation` is "plain"."""
    if implementation == "plain" or not on_tensorflow():
        return plain(problem)
    tiles = True if implementation == "tiled" else tiles_pay(problem)
    return ops.cond(tiles, lambda: tiled_mix(problem), lambda: plain(problem)[0]), None


def tiles_pay(problem: Problem) -> Tensor:
    if problem.query.shape[2] == 1:
        return False
    queries, keys = ops.shape(problem.query)[2], ops.shape(problem.key)[2]
    return queries * keys > (256 * 256 if problem.vector is None else 256)
