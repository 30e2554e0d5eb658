"""The key-value cache: a value that goes in and comes out, and is never changed in place."""

from typing import Any, NamedTuple

from keras import ops

from keras_attention._arguments import checks
from keras_attention._arguments.segments import check_segments, is_pair, sides
from keras_attention._backend.devices import can_update_by_scatter
from keras_attention._backend.modes import require
from keras_attention._backend.portable import pick
from keras_attention._backend.tensors import Tensor, as_tensor, dtype_of
from keras_attention._base.memory import PreparedMemory
from keras_attention._core.heads import transposed
from keras_attention._core.masks import all_of
from keras_attention._core.positions import LAST_POSITION, positions

CACHE_IS_FULL = "The cache is full: `step` ran past `max_length`. Give `init_cache` a larger one."


class KeyValueCache(NamedTuple):
    """The keys and values of earlier positions. A layer's `init_cache` and `step` return one.

    Attributes:
        key: The projected keys, (batch, key/value heads, max_length, key_dim).
        value: The projected values, (batch, key/value heads, max_length, value_dim). This is None
            if the layer uses its keys as values.
        mask: (batch, max_length). True where a slot holds a token that is not padding.
        index: The next position of each row, (batch,). Position p is kept in slot p % max_length.

    Examples:
        >>> layer, x = ka.MultiHeadAttention(2, 4), np.ones((1, 3, 8))
        >>> layer.build(x.shape, x.shape)
        >>> _, cache = layer.step(x, layer.init_cache(1, 4), mask=np.array([[0, 1, 1]]))
        >>> cache.index.numpy().tolist(), cache.mask.numpy().tolist()
        ([3], [[False, True, True, False]])
    """

    key: Tensor
    value: Tensor
    mask: Tensor
    index: Tensor

    @classmethod
    def read(cls, cache: Any) -> "KeyValueCache":
        """Takes any tuple of the four, since a SavedModel gives back a class of its own."""
        if not isinstance(cache, tuple) or len(cache) != len(cls._fields):
            checks.refuse("cache", "be the result of `init_cache` or `step`", type(cache))
        return cls(*cache)


def cache_of(memory: PreparedMemory, index: Tensor, length: Tensor) -> KeyValueCache:
    """The cache of `length` slots after the first `index` positions of each row of `memory`."""
    held = slot_positions(index, length)[:, 0, 0]
    at = ops.minimum(held, ops.shape(memory.mask)[1] - 1)
    key, value = (None if x is None else pick(x, at, axis=2) for x in memory[:2])
    is_real = pick(ops.cast(memory.mask, "int32"), at) > 0
    return KeyValueCache(key, value, is_real & (held < ops.expand_dims(index, 1)), index)


def with_slots(cache: KeyValueCache, slots: Tensor) -> KeyValueCache:
    """Cut, or filled up with empty slots. TensorFlow copies nothing if the number is the same."""
    more = ops.maximum(slots - ops.shape(cache.mask)[1], 0)

    def resized(x: Tensor) -> Tensor:
        return ops.pad(x[:, :, :slots], ((0, 0), (0, 0), (0, more), (0, 0)))

    value = None if cache.value is None else resized(cache.value)
    mask = ops.pad(ops.cast(cache.mask, "float32")[:, :slots], ((0, 0), (0, more))) > 0
    return KeyValueCache(resized(cache.key), value, mask, cache.index)


class CacheView:
    """The cache `after` some new positions, and the `memory` that their queries read.

    That is the same cache, unless it rolls and there are several: a later position could then
    overwrite a key that an earlier one needs, so they read the old cache and then their own keys.
    """

    def __init__(self, cache: KeyValueCache, new: PreparedMemory, window: int | None) -> None:
        steps, self.length = ops.shape(new.key)[2], ops.shape(cache.mask)[1]
        self.fits = cache.index <= self.length - steps
        message = CACHE_IS_FULL
        if window is not None:
            self.fits = ops.logical_or(self.fits, self.length >= min(window, LAST_POSITION))
            message += f" One of {window:,}, the sliding window, never fills."
        index = require(ops.all(self.fits), message, then=cache.index)
        # Under XLA nothing raises, and an index that has overflowed is negative.
        self.fits = all_of(self.fits, index >= 0, index <= LAST_POSITION - steps)
        message = f"A cache counts up to {LAST_POSITION:,} positions. Start a new one."
        self.at = require(ops.all(self.fits), message, then=positions(steps, index))
        self.after = write(cache, new, self.at % self.length)
        self.is_joined = window is not None and new.key.shape[2] != 1
        if self.is_joined:
            parts = zip(cache, new, (2, 2, 1), strict=False)
            self.memory = PreparedMemory(
                *(None if a is None else ops.concatenate([a, b], axis) for a, b, axis in parts)
            )
            self.positions = ops.concatenate(
                [slot_positions(cache.index, self.length), transposed(self.at)], axis=3
            )
        else:
            self.memory = PreparedMemory(*self.after[:3])
            self.positions = (
                None if window is None else slot_positions(self.after.index, self.length)
            )

    @property
    def key_positions(self) -> Tensor:
        """(batch, 1, 1, keys), of `memory`. `positions` is None where they are just 0, 1, 2…."""
        if self.positions is None:
            return slot_positions(self.after.index, self.length)
        return self.positions

    def by_key(self, bias: Any) -> Tensor | None:
        """A bias for each slot as one for each key of `memory`."""
        if bias is None or not self.is_joined:
            return bias
        bias = as_tensor(bias)
        return pick(bias, self.positions[:, 0, 0] % ops.shape(bias)[-1])

    def by_slot(self, weights: Tensor) -> Tensor:
        """No two keys within one query's window have the same slot."""
        if not self.is_joined:
            return weights
        goes_to = ops.equal(self.at % self.length, transposed(positions(self.length)))
        old, new = weights[..., : self.length], weights[..., self.length :]
        return old + ops.matmul(new, ops.cast(goes_to, dtype_of(weights)))

    def segments(self, ids: Any) -> tuple[Tensor, Tensor] | None:
        """The ids of the new positions and of `memory`, from those of the whole sequence."""
        if ids is None:
            return None
        batch, _, steps, _ = self.at.shape
        check_segments(ids, batch, steps if is_pair(ids) else None, None)
        of_queries, whole = sides(ids)
        given = ops.shape(whole)[1]
        self.fits = ops.logical_and(self.fits, self.after.index <= given)
        message = "`segment_ids` must have an id for every position so far, the cached ones too."
        whole = require(ops.all(self.fits), message, then=whole)
        if not is_pair(ids):
            of_queries = pick(whole, ops.minimum(self.at[:, 0, :, 0], given - 1))
        return of_queries, pick(whole, ops.minimum(self.key_positions[:, 0, 0], given - 1))


def slot_positions(index: Tensor, length: Tensor) -> Tensor:
    """(batch, 1, 1, slots): the position that each slot holds, or is the first to get."""
    slots, last = transposed(positions(length)), ops.reshape(index - 1, (-1, 1, 1, 1))
    return ops.maximum(slots, last - (last - slots) % length)


def write(cache: KeyValueCache, new: PreparedMemory, slots: Tensor) -> KeyValueCache:
    index, length = cache.index + ops.shape(slots)[2], ops.shape(cache.mask)[1]
    key, value, mask = new
    if key.shape[2] != 1:  # of more positions than there are slots, the last stay
        key, value, slots = (None if x is None else x[:, :, -length:] for x in (key, value, slots))
        mask = mask[:, -length:]
    batch, heads, steps, _ = ops.shape(key)

    # (batch, heads, steps, 3). A scatter has a gradient and needs no XLA, unlike `slice_update`.
    rows = ops.reshape(ops.arange(batch, dtype="int32"), (-1, 1, 1, 1))
    head_ids = ops.reshape(ops.arange(heads, dtype="int32"), (1, -1, 1, 1))
    where = ops.concatenate(
        [ops.broadcast_to(x, (batch, heads, steps, 1)) for x in (rows, head_ids, slots)], axis=-1
    )
    real, added = (ops.cast(x, "float32") for x in (cache.mask, mask))  # a GPU scatters no bools
    return KeyValueCache(
        key=scatter(cache.key, where, key),
        value=None if value is None else scatter(cache.value, where, value),
        mask=scatter(real, where[:, 0, :, ::2], added) > 0,
        index=index,
    )


def scatter(x: Tensor, where: Tensor, updates: Tensor) -> Tensor:
    """With the indices as one list, since backends disagree about any further axes."""
    depth = where.shape[-1]
    updates = ops.reshape(updates, (-1, *x.shape[depth:]))
    where = ops.reshape(where, (-1, depth))
    if can_update_by_scatter(x):
        return ops.scatter_update(x, where, updates)
    written = ops.scatter(where, ops.ones_like(updates[:, :1]), (*ops.shape(x)[:depth], 1)) > 0
    return ops.where(written, ops.scatter(where, updates, ops.shape(x)), x)
