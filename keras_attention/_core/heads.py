"""Products in which consecutive query heads share one key/value head."""

from keras import ops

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


def transposed(x: Tensor) -> Tensor:
    """Transposes each head's matrix."""
    return ops.transpose(x, (0, 1, 3, 2))


def one_head(x: Tensor) -> Tensor:
    """(batch, length, width) to (batch, 1, length, width)."""
    return ops.expand_dims(x, 1)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Divides the features of (batch, length, width) among heads, unless x has its heads."""
    if len(x.shape) == 4 or heads == 1:
        return x if len(x.shape) == 4 else one_head(x)
    if x.shape[-1] % heads:
        raise ValueError(f"{heads} heads cannot share a width of {x.shape[-1]}. Project it first.")
    return swap_heads_and_length(ops.reshape(x, (*ops.shape(x)[:2], heads, x.shape[-1] // heads)))


def join_heads(x: Tensor) -> Tensor:
    if x.shape[1] == 1:
        return ops.squeeze(x, 1)
    batch, heads, length, width = ops.shape(x)
    return ops.reshape(swap_heads_and_length(x), (batch, length, heads * width))


def swap_heads_and_length(x: Tensor) -> Tensor:
    return ops.transpose(x, (0, 2, 1, 3))
