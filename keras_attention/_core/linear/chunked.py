"""The recurrence by matrix products, a chunk of positions at a time (Yang et al., 2024).

With S the state before a chunk, and every product decayed over the positions between its factors:

    U = (I + β K Kᵀ below the diagonal)⁻¹ β (V - K S)       without the delta rule, U = β V
    output = Q S + (Q Kᵀ up to the diagonal) U
    S ← S + Kᵀ U

Only the products with S wait for the chunk before.
"""

import math
from typing import NamedTuple

from keras import ops

from keras_attention._backend.nests import map_tensors
from keras_attention._backend.scan import scan
from keras_attention._backend.tensors import Tensor, dtype_of, dynamic_shape
from keras_attention._core.heads import transposed
from keras_attention._core.linear import triangles
from keras_attention._core.linear.recurrence import Terms, naive

# Work within a chunk grows with its length, and work on the state with the keys' width. So a chunk
# is about as long as a key is wide, within these two powers of two.
SHORTEST_CHUNK, LONGEST_CHUNK = 16, 32


class Chunk(NamedTuple):
    """All that does not depend on the state. Each is (batch, heads, rows, columns)."""

    query: Tensor  # decayed from the chunk's start
    key: Tensor | None  # likewise, for the delta rule
    value: Tensor
    to_writes: Tensor | None  # the inverse in U, times β
    reads: Tensor  # Q Kᵀ
    last_key: Tensor  # Kᵀ, decayed to the chunk's end
    decay: Tensor | None  # over the whole chunk


def chunked(terms: Terms, state: Tensor, delta_rule: bool) -> tuple[Tensor, Tensor]:
    """The same as `naive`."""
    batch, length, heads, width = dynamic_shape(terms.value)
    size = min(max(power_of_two(terms.key.shape[3]), SHORTEST_CHUNK), LONGEST_CHUNK)
    if not isinstance(length, int):
        count = (length + size - 1) // size
    elif length == 1:
        return naive(terms, state, delta_rule)
    else:
        size = min(size, power_of_two(length))
        count = max(1, math.ceil(length / size))
    spare = count * size - length
    is_exact = isinstance(spare, int) and spare == 0

    def cut(x: Tensor) -> Tensor:
        """To (chunks · batch, heads, size, width). A position of zeros changes no state."""
        own_width = dynamic_shape(x)[3]
        x = x if is_exact else ops.pad(x, ((0, 0), (0, spare), (0, 0), (0, 0)))
        x = ops.transpose(ops.reshape(x, (batch, count, size, heads, own_width)), (1, 0, 3, 2, 4))
        return ops.reshape(x, (count * batch, heads, size, own_width))

    def by_chunk(x: Tensor) -> Tensor:
        return ops.reshape(x, (count, batch, *dynamic_shape(x)[1:]))

    chunks = within_chunks(map_tensors(cut, terms), delta_rule)
    spec = (batch, heads, size, width), dtype_of(state)
    state, (output,) = scan(one_chunk, state, map_tensors(by_chunk, chunks), [spec], None, axis=0)
    output = ops.transpose(output, (1, 0, 3, 2, 4))
    output = ops.reshape(output, (batch, count * size, heads, width))
    if not is_exact:
        output = ops.reshape(output[:, :length], (batch, length, heads, width))
    return output, state


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def within_chunks(terms: Terms, delta_rule: bool) -> Chunk:
    query, key, value, log_decay, beta = terms
    readers = [query, key] if delta_rule else [query]
    reads, *overlaps = triangles.decayed_products(readers, key, log_decay)
    decay = None
    if log_decay is not None:
        from_start = triangles.decay_from_start(log_decay)
        readers, key = [x * from_start for x in readers], key * triangles.decay_to_end(log_decay)
        decay = transposed(ops.exp(ops.sum(log_decay, axis=2, keepdims=True)))
    if not delta_rule:
        return Chunk(readers[0], None, beta * value, None, reads, transposed(key), decay)
    to_writes = triangles.unit_inverse(beta * overlaps[0]) * transposed(beta)
    return Chunk(readers[0], readers[1], value, to_writes, reads, transposed(key), decay)


def one_chunk(_: Tensor, state: Tensor, chunk: Chunk) -> tuple[Tensor, list[Tensor]]:
    writes = chunk.value
    if chunk.to_writes is not None:
        writes = chunk.to_writes @ (writes - chunk.key @ state)
    output = chunk.query @ state + chunk.reads @ writes
    kept = state if chunk.decay is None else chunk.decay * state
    return kept + chunk.last_key @ writes, [output]
