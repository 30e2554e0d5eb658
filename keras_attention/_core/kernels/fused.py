"""The backends' own fused kernels, with our rule for empty rows.

Each is used only where its source shows that it computes our equation in linear memory. So JAX's
takes no mask, which it would need as a whole matrix, and no TPU kernel is used. Neither gives a
log-sum-exp that has a gradient.
"""

from keras import ops

from keras_attention._backend import fused
from keras_attention._backend.tensors import Tensor, constant
from keras_attention._core.attention import Attended, attention
from keras_attention._core.kernels.costs import can_be_cut, in_parts, is_known
from keras_attention._core.masks import all_of
from keras_attention._core.problem import TRIANGLE, Modifier, Problem

QUERY_AXIS, KEY_AXIS = 2, 3


def supports(problem: Problem, implementation: str) -> bool:
    query, key, value = problem.query, problem.key, problem.value
    if not (
        can_be_cut(problem)
        and is_known(problem)
        and problem.is_masked_dot_product
        and (query.shape[3], query.dtype) == (value.shape[3], value.dtype)
    ):
        return False
    of_keys, causal = masks_of_keys(problem)
    if any(varies(mask, QUERY_AXIS) for mask in of_keys) and in_parts(problem, implementation):
        return False  # it would need a mask of all pairs
    return fused.is_available(query, key, value, bool(of_keys), causal)


def run(problem: Problem, implementation: str) -> Attended:
    of_keys, causal = masks_of_keys(problem)
    allowed = all_of(*(mask(None)[1] for mask in of_keys))
    has_keys = all_of(*(x(None)[1] for x in problem.modifiers if not varies(x, KEY_AXIS)))
    if allowed is not None:
        reads_any = ops.any(allowed, axis=-1, keepdims=True)
        # An empty row reads everything, and then loses its mix.
        allowed, has_keys = allowed | ~reads_any, all_of(has_keys, reads_any)
    sources = problem.query, problem.key, problem.value
    mix = fused.mix(*sources, allowed, causal)
    mix = mix if has_keys is None else ops.where(has_keys, mix, constant(0.0, mix))

    def plain(*sources: Tensor) -> Tensor:
        return attention(problem.with_sources(sources)).mix

    return Attended(fused.with_second_derivative(mix, plain, sources))


def varies(modifier: Modifier, axis: int) -> bool:
    return any(x.shape[axis] > 1 for x, _ in modifier.tensors())


def masks_of_keys(problem: Problem) -> tuple[list[Modifier], bool]:
    """The masks that hide some keys, and whether the kernel's own causal mask replaces them."""
    of_keys = [modifier for modifier in problem.modifiers if varies(modifier, KEY_AXIS)]
    causal = len(of_keys) == 1 and of_keys[0].diagonals == TRIANGLE
    return [] if causal else of_keys, causal
