"""Shared heads, padding and packed documents, each as a change to the recurrence's terms."""

from keras import ops

from keras_attention._backend.nests import map_tensors
from keras_attention._backend.portable import select
from keras_attention._backend.tensors import Tensor, constant, dtype_of, dynamic_shape
from keras_attention._core.heads import swap_heads_and_length
from keras_attention._core.linear.chunked import chunked
from keras_attention._core.linear.recurrence import Terms

FORGET_ALL = -1e4  # a log decay whose exponential is 0. It is finite, so that 0 times it is 0


def as_terms(given: Terms, mask: Tensor | None, starts: Tensor | None) -> Terms:
    """`mask` marks real positions, and `starts` those that begin a document: (batch, length)."""
    if mask is not None:  # terms of zero neither write, decay nor read
        given = map_tensors(lambda x: select(by_position(mask), x), given)
    query, key, value, log_decay, beta = given
    group = value.shape[2] // key.shape[2]
    if group > 1:
        query, key = (ops.repeat(x, group, axis=2) for x in (query, key))
    if starts is not None:
        forgetting = ops.cast(by_position(starts), dtype_of(beta)) * constant(FORGET_ALL, beta)
        log_decay = forgetting + (ops.zeros_like(beta) if log_decay is None else log_decay)
    if log_decay is not None:
        log_decay = ops.maximum(log_decay, constant(FORGET_ALL, log_decay))
    return Terms(query, key, value, log_decay, beta)


def by_position(x: Tensor) -> Tensor:
    """(batch, length) to (batch, length, 1, 1)."""
    return ops.expand_dims(ops.expand_dims(x, 2), 3)


def mix(terms: Terms, state: Tensor | None, delta_rule: bool) -> tuple[Tensor, Tensor]:
    """The output and the last state. By default the first state is zeros."""
    if state is None:
        batch, _, heads, width = dynamic_shape(terms.value)
        state = ops.zeros((batch, heads, terms.key.shape[3], width), dtype_of(terms.value))
    return chunked(terms, state, delta_rule)


def weights_of(terms: Terms, delta_rule: bool) -> Tensor:
    """The matrix A, (batch, heads, length, length), for which output = A · values.

    The output is linear in the values, so A is the output when they are the identity.
    """
    batch, length, heads, _ = dynamic_shape(terms.value)
    place = ops.arange(length, dtype="int32")
    identity = ops.equal(ops.reshape(place, (1, -1, 1, 1)), ops.reshape(place, (1, 1, 1, -1)))
    identity = ops.cast(identity, dtype_of(terms.value))
    identity = ops.broadcast_to(identity, (batch, length, heads, length))
    return swap_heads_and_length(mix(terms._replace(value=identity), None, delta_rule)[0])
