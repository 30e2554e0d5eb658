"""The key-value cache: a value that goes in and comes out, and is never changed in place."""

from typing import NamedTuple

from keras import ops

from keras_attention._core.positions import positions
from keras_attention._core.tensorflow_ops import require
from keras_attention._core.tensors import Tensor
from keras_attention._layers.memory import PreparedMemory


class KeyValueCache(NamedTuple):
    """What `MultiHeadAttention.init_cache` and `step` return.

    Example:
        >>> layer, x = ka.MultiHeadAttention(2, 4), np.ones((1, 3, 8))
        >>> layer.build(x.shape, x.shape)
        >>> _, cache = layer.step(x, layer.init_cache(1, 4), mask=np.array([[0, 1, 1]]))
        >>> cache.index.numpy().tolist(), cache.mask.numpy().tolist()
        ([3], [[False, True, True, False]])
    """

    key: Tensor  # (batch, key/value heads, max_length, key_dim)
    value: Tensor  # (batch, key/value heads, max_length, value_dim)
    mask: Tensor  # (batch, max_length): True where a slot holds a token that is not padding
    index: Tensor  # (batch,): the next slot to be written


def append(cache: KeyValueCache, new: PreparedMemory) -> tuple[KeyValueCache, Tensor]:
    """Writes `new` at each row's index. Also returns, for each row, whether it fitted."""
    batch, heads, steps, _ = ops.shape(new.key)
    max_length = ops.shape(cache.mask)[1]
    index = cache.index + steps
    fits = index <= max_length
    message = "The cache is full: `step` ran past `max_length`. Give `init_cache` a larger one."
    slots = require(ops.all(fits), message, then=positions(steps, cache.index))
    slots = ops.minimum(slots, max_length - 1)

    # (batch, heads, steps, 3). A scatter has a gradient and needs no XLA, unlike `slice_update`.
    rows = ops.reshape(ops.arange(batch, dtype="int32"), (-1, 1, 1, 1))
    head_ids = ops.reshape(ops.arange(heads, dtype="int32"), (1, -1, 1, 1))
    where = ops.concatenate(
        [ops.broadcast_to(x, (batch, heads, steps, 1)) for x in (rows, head_ids, slots)], axis=-1
    )
    mask = ops.ones((batch, steps), "bool") if new.mask is None else new.mask
    written = KeyValueCache(
        key=scatter(cache.key, where, new.key),
        value=scatter(cache.value, where, new.value),
        mask=scatter(cache.mask, where[:, 0, :, ::2], mask),
        index=index,
    )
    return written, fits


def scatter(x: Tensor, where: Tensor, updates: Tensor) -> Tensor:
    """With the indices as one list, since backends disagree about any further axes."""
    depth = where.shape[-1]
    updates = ops.reshape(updates, (-1, *x.shape[depth:]))
    return ops.scatter_update(x, ops.reshape(where, (-1, depth)), updates)
