"""A kernel's result as one tensor, in which any log-sum-exp is a last column of the mix.

Loops and custom gradients then need to carry only that one.
"""

from keras import ops

from keras_attention._backend.tensors import Tensor, widen
from keras_attention._core.attention import Attended


def joined(result: Attended) -> Tensor:
    if result.log_sum_exp is None:
        return result.mix
    return ops.concatenate([widen(result.mix), result.log_sum_exp], axis=-1)


def separated(x: Tensor, has_log_sum_exp: bool, dtype: str) -> Attended:
    if not has_log_sum_exp:
        return Attended(ops.cast(x, dtype))
    return Attended(ops.cast(x[..., :-1], dtype), None, x[..., -1:])
