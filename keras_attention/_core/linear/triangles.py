"""Lower triangular matrices over a chunk's positions, each made from those of its two halves.

Tensors are (batch, heads, size, width), where the size is a power of two. Both halves are computed
at once, side by side on the heads axis.
"""

import numpy as np
from keras import ops

from keras_attention._backend.portable import matmul_transposed, project
from keras_attention._backend.tensors import Tensor, dtype_of
from keras_attention._core.heads import transposed


def ones_below(like: Tensor, diagonal: bool) -> Tensor:
    """(size, size), with ones below the diagonal, and on it if asked."""
    return ops.convert_to_tensor(np.tri(like.shape[2], k=0 if diagonal else -1), dtype_of(like))


def decay_from_start(log_decay: Tensor) -> Tensor:
    """What is left, at each position, of the state before the first."""
    so_far = ops.transpose(ones_below(log_decay, diagonal=True))
    return ops.exp(transposed(project(transposed(log_decay), so_far)))


def decay_to_end(log_decay: Tensor) -> Tensor:
    """What is left, after the last position, of what each position wrote."""
    later = ones_below(log_decay, diagonal=False)
    return ops.exp(transposed(project(transposed(log_decay), later)))


def decayed_products(readers: list[Tensor], key: Tensor, log_decay: Tensor | None) -> list[Tensor]:
    """For each reader x: xᵢ · (what is left of keyⱼ at position i), and 0 where j is after i.

    Each pair sums its own log decays. A difference of two running sums would lose the small ones
    that follow a large one, and a quotient of two running products would overflow.
    """
    if log_decay is not None and log_decay.shape[3] > 1:
        return with_decay_by_feature(readers, key, log_decay)
    left = ones_below(key, diagonal=True)
    if log_decay is not None:
        between = project(transposed(log_decay) * left, ones_below(key, diagonal=False))
        left = left * ops.exp(between)
    return [matmul_transposed(x, key) * left for x in readers]


def with_decay_by_feature(readers: list[Tensor], key: Tensor, log_decay: Tensor) -> list[Tensor]:
    """A key of the first half decays up to the middle, and from there to a reader in the second."""
    if key.shape[2] == 1:
        return [ops.sum(x * key, axis=3, keepdims=True) for x in readers]
    within = with_decay_by_feature([halves(x) for x in readers], halves(key), halves(log_decay))
    early, late = ops.split(log_decay, 2, axis=2)
    at_middle, onward = ops.split(key, 2, axis=2)[0] * decay_to_end(early), decay_from_start(late)
    across = [matmul_transposed(ops.split(x, 2, axis=2)[1] * onward, at_middle) for x in readers]
    return [from_blocks(both, corner) for both, corner in zip(within, across, strict=True)]


def unit_inverse(matrix: Tensor) -> Tensor:
    """The inverse of the identity plus the part of `matrix` below its diagonal.

    A power series would be shorter, but its terms cancel to noise when keys are alike.
    """
    if matrix.shape[2] == 1:
        return ops.ones_like(matrix)
    top, bottom = ops.split(matrix, 2, axis=2)
    (first, _), (corner, second) = ops.split(top, 2, axis=3), ops.split(bottom, 2, axis=3)
    both = unit_inverse(ops.concatenate([first, second], axis=1))
    if corner.shape[2] > 1:  # a single position's inverse is 1
        first, second = ops.split(both, 2, axis=1)
        corner = second @ corner @ first
    return from_blocks(both, -corner)


def halves(x: Tensor) -> Tensor:
    return ops.concatenate(ops.split(x, 2, axis=2), axis=1)


def from_blocks(both: Tensor, corner: Tensor) -> Tensor:
    """The matrices of `both` halves on the diagonal, and `corner` below it."""
    first, second = ops.split(both, 2, axis=1)
    rows = [first, ops.zeros_like(first)], [corner, second]
    return ops.concatenate([ops.concatenate(row, axis=3) for row in rows], axis=2)
