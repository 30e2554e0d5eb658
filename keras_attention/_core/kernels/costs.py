"""What `implementation="auto"` decides by: the bytes of a call's scores, and where they lie."""

import math

from keras import ops

from keras_attention._backend.devices import on_accelerator
from keras_attention._backend.gradients import may_be_differentiated
from keras_attention._backend.modes import is_taped
from keras_attention._backend.tensors import Tensor, dtype_of, dynamic_shape
from keras_attention._core.problem import Problem

# The most bytes of scores that are computed at once. Beyond these, a CPU's tiles are about as
# quick (`python -m benchmarks.crossover`). An accelerator's are not, so memory alone decides.
PLAIN_BYTES = {"cpu": 2**24, "accelerator": 2**29}
# Training keeps every layer's scores, and inference only one's at a time.
MORE_WITHOUT_GRADIENTS = 4
USUAL_BATCH = 32  # for a graph that knows its lengths but not its batch, and needs only one path
WIDER_ON_ACCELERATORS = 8  # each side of a tile


def can_be_cut(problem: Problem) -> bool:
    return problem.query.shape[2] != 1 and not problem.needs_weights


def is_known(problem: Problem) -> bool:
    """Whether no size but the batch's is a symbol, as in an export or when Keras infers shapes."""
    return all(isinstance(n, int) for x in (problem.query, problem.key) for n in x.shape[1:])


def is_masked_inference(problem: Problem) -> bool:
    """Whether TensorFlow is to compute only the mix of masked dot products, on a CPU."""
    return (
        not (is_taped() or on_accelerator(problem.query))
        and problem.is_masked_dot_product
        and bool(problem.modifiers)
        and all(isinstance(n, int) for x, _ in problem.tensors() for n in x.shape)
    )


def in_parts(problem: Problem, implementation: str) -> Tensor:
    """A Python boolean, or a tensor if it depends on lengths that are not known yet."""
    if implementation == "tiled":
        return True
    return is_too_large(problem, may_be_differentiated(problem.sources))


def is_too_large(problem: Problem, with_gradients: bool) -> Tensor:
    batch, heads, queries, width = dynamic_shape(problem.query)
    keys = dynamic_shape(problem.key)[2]
    most = PLAIN_BYTES["accelerator" if on_accelerator(problem.query) else "cpu"]
    most *= 1 if with_gradients else MORE_WITHOUT_GRADIENTS
    size = 8 if dtype_of(problem.query) == "float64" else 4
    most_pairs = most / (size * problem.score.numbers_per_pair(width))
    if all(isinstance(n, int) for n in (heads, queries, keys)):
        batch = batch if isinstance(batch, int) else USUAL_BATCH
        return batch * heads * queries * keys > most_pairs
    # In int32 the product could overflow.
    return math.prod(ops.cast(n, "float32") for n in (batch, heads, queries, keys)) > most_pairs


def tile_of(problem: Problem) -> tuple[int, int, int]:
    """Its usual rows and columns, and how many numbers to fill it up to with more examples."""
    rows, columns, numbers = problem.score.TILE
    if problem.score.is_dot_product and not problem.modifiers:
        columns *= 2  # narrow tiles pay only where some may be skipped
    wider = WIDER_ON_ACCELERATORS if on_accelerator(problem.query) else 1
    return rows * wider, columns * wider, numbers * wider**2
