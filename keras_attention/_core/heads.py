"""Products in which consecutive query heads share one key/value head."""

from keras import ops

from keras_attention._backend.modes import is_eager, tf
from keras_attention._backend.tensors import Tensor


def regroup(x: Tensor, heads: int) -> Tensor:
    """Trades heads for rows, or back: (batch, h, rows, n) to (batch, heads, rows·h/heads, n)."""
    if x.shape[1] == heads:
        return x
    batch, own_heads, rows, columns = ops.shape(x)
    return ops.reshape(x, (batch, heads, rows * own_heads // heads, columns))


def grouped_matmul(x: Tensor, shared: Tensor) -> Tensor:
    """x @ shared, where `shared` may have fewer heads than x, without repeating it."""
    return regroup(ops.matmul(regroup(x, shared.shape[1]), shared), x.shape[1])


def dot_products(x: Tensor, shared: Tensor) -> Tensor:
    """x @ turn(shared). A graph's optimizer spares the turning, and eagerly this does."""
    if not is_eager(x):
        return grouped_matmul(x, turn(shared))
    return regroup(tf.matmul(regroup(x, shared.shape[1]), shared, transpose_b=True), x.shape[1])


def turn(x: Tensor) -> Tensor:
    """Transposes each head's matrix."""
    return ops.transpose(x, (0, 1, 3, 2))


def one_head(x: Tensor) -> Tensor:
    """(batch, length, width) to (batch, 1, length, width)."""
    return ops.expand_dims(x, 1)


def swap_heads_and_length(x: Tensor) -> Tensor:
    return ops.transpose(x, (0, 2, 1, 3))
