"""The equation of linear attention. Each head keeps a matrix S, and for each position:

    S ← exp(log_decay) · S
    S ← S + β · k (v - Sᵀk)ᵀ        without the delta rule, S ← S + β · k vᵀ
    output = Sᵀq

The delta rule replaces what S held under the key k, where the plain rule only adds to it.
"""

from typing import NamedTuple

from keras import ops

from keras_attention._backend.nests import map_tensors
from keras_attention._backend.scan import scan
from keras_attention._backend.tensors import Tensor, dtype_of, dynamic_shape
from keras_attention._core.heads import transposed


class Terms(NamedTuple):
    """Each is (batch, length, heads, width), and float32 or wider."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor | None  # of width 1, or the keys' width. None forgets nothing
    beta: Tensor  # of width 1


def naive(terms: Terms, state: Tensor, delta_rule: bool) -> tuple[Tensor, Tensor]:
    """The output, shaped as the values are, and the last state."""

    def one_position(_: Tensor, state: Tensor, own: Terms) -> tuple[Tensor, list[Tensor]]:
        query, key, value, log_decay, beta = own  # each is (batch, heads, 1, width)
        if log_decay is not None:
            state = transposed(ops.exp(log_decay)) * state
        if delta_rule:
            value = value - key @ state
        state = state + transposed(key) * (beta * value)
        return state, [query @ state]

    batch, _, heads, width = dynamic_shape(terms.value)
    rows = map_tensors(lambda x: ops.expand_dims(x, 3), terms)
    spec = (batch, heads, 1, width), dtype_of(state)
    state, (output,) = scan(one_position, state, rows, [spec], None)
    return ops.squeeze(output, 3), state
