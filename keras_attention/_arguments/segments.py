"""The `segment_ids` argument: one tensor for both queries and keys, or a pair of tensors."""

from typing import Any

from keras import ops

from keras_attention._arguments import checks
from keras_attention._arguments.inputs import fits_batch, read_integers
from keras_attention._backend.portable import per_key, per_query, pick, places
from keras_attention._backend.tensors import Tensor, dtype_of, static_shape
from keras_attention._core.modifiers import Segments

NAME = "segment_ids"


def is_pair(ids: Any) -> bool:
    return isinstance(ids, list | tuple) and len(ids) == 2 and len(static_shape(ids[1])) > 1


def sides(ids: Any) -> list[Tensor]:
    """The queries' ids and the keys', both dense. A one-step query's may lack their length axis."""
    if not is_pair(ids):
        return [read_integers(NAME, ids)] * 2
    found = (read_integers(NAME, side) for side in ids)
    return [ops.expand_dims(side, 1) if len(side.shape) == 1 else side for side in found]


def check_segments(ids: Any, batch: int | None, queries: int | None, keys: int | None) -> None:
    for side, length in zip(sides(ids), (queries, keys), strict=True):
        if not fits_batch(tuple(side.shape), batch, length):
            rule = f"be (batch, length), or a pair of the shapes {(batch, queries)} and"
            checks.refuse_shape(NAME, f"{rule} {(batch, keys)} for queries and keys", side.shape)


def read_segments(ids: Any, queries: Tensor, keys: Tensor) -> Segments:
    of_queries, of_keys = (
        # The reshape fails on a wrong length at run time. Otherwise a length of 1 would broadcast.
        ops.reshape(side, (ops.shape(side)[0], length))
        for side, length in zip(sides(ids), (queries, keys), strict=True)
    )
    dtype = "int64" if any("64" in dtype_of(x) for x in (of_queries, of_keys)) else "int32"
    return Segments(per_query(ops.cast(of_queries, dtype)), per_key(ops.cast(of_keys, dtype)))


def check_own_segments(ids: Any, batch: int | None, length: int | None) -> None:
    """Checks the ids for a layer that takes a single sequence, where a pair makes no sense."""
    if ids is None:
        return
    if is_pair(ids):
        checks.refuse(NAME, "be one (batch, length) tensor: this layer takes no pair", type(ids))
    check_segments(ids, batch, length, length)


def document_starts(ids: Any, mask: Tensor | None, batch: Tensor, length: Tensor) -> Tensor:
    """(batch, length): True where the id differs from that of the previous unpadded position."""
    ids = sides(ids)[0]
    ids = ops.broadcast_to(ops.reshape(ids, (ops.shape(ids)[0], length)), (batch, length))
    if mask is not None:
        ids = pick(ids, last_real(mask))
    return ops.not_equal(ids, ops.concatenate([ids[:, :1], ids[:, :-1]], axis=1))


def last_real(mask: Tensor) -> Tensor:
    """For each position, the last unpadded position up to it. Left padding gets the first one."""
    batch, length = ops.shape(mask)
    real, place = ops.cast(mask, "int32"), places(length)
    so_far = ops.cumsum(real, axis=1)
    # A scatter sorts the positions, with the real ones first.
    rank = ops.where(mask, so_far - 1, ops.sum(real, axis=1, keepdims=True) + place - so_far)
    slots = ops.reshape(rank + ops.transpose(places(batch)) * length, (-1, 1))
    every_place = ops.reshape(ops.broadcast_to(place, (batch, length)), (-1,))
    real_first = ops.scatter(slots, every_place, (batch * length,))
    return pick(ops.reshape(real_first, (batch, length)), ops.maximum(so_far - 1, 0))
