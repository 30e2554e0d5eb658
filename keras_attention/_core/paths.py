"""The choice between the plain and the tiled path."""

from keras import ops

from keras_attention._core.problem import Problem
from keras_attention._core.tensorflow_ops import on_tensorflow
from keras_attention._core.tensors import Tensor
from keras_attention._core.tiled.gradient import tiled_mix
from keras_attention._core.tiled.grid import at_least_one

IMPLEMENTATIONS = ("auto", "plain", "tiled")

# `auto` tiles past these numbers of query-key pairs, times `units` for the additive score. They
# are the crossovers that `python -m benchmarks.crossover` measures.
DOT_CROSSOVER = 256**2
ADDITIVE_CROSSOVER = 12**2 * 256


def attend(problem: Problem, implementation: str) -> tuple[Tensor, Tensor | None]:
    """The mix, and the weights if the plain path is taken."""
    is_empty = any(size == 0 for x in problem[:2] for size in x.shape)
    one_query = problem.query.shape[2] == 1  # its scores are linear in the keys already
    if implementation == "plain" or is_empty or one_query or not on_tensorflow():
        return problem.solve_plainly()
    use_tiles = implementation == "tiled" or tiles_pay(problem)
    if not isinstance(use_tiles, bool):
        return tiled_mix(problem, use_tiles), None
    return (tiled_mix(problem), None) if use_tiles else problem.solve_plainly()


def tiles_pay(problem: Problem) -> Tensor:
    """A Python boolean if the lengths are known, else a tensor."""
    (_, _, queries, width), keys = ops.shape(problem.query), ops.shape(problem.key)[2]
    pairs = DOT_CROSSOVER if problem.vector is None else ADDITIVE_CROSSOVER // width
    # Not queries · keys, which can overflow an int32.
    return queries > pairs // at_least_one(keys)
