"""The equation of linear attention. Each head keeps a matrix S, and for each position:

    S ← exp(log_decay) · S
    S ← S + β · k (v - Sᵀk)ᵀ        without the delta rule, S ← S + β · k vᵀ
    output = Sᵀq

The delta rule replaces what S held under the key k, where the plain rule only adds to it.
"""

from functools import partial
from typing import NamedTuple

from keras import ops

from keras_attention._backend.tensors import Tensor
from keras_attention._core.heads import transposed
from keras_attention._core.linear.loop import in_order, map_given


class Terms(NamedTuple):
    """Each is (batch, length, heads, width), and float32 or wider."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor | None  # of width 1, or the keys' width. None forgets nothing
    beta: Tensor  # of width 1


def one_position(state: Tensor, terms: Terms, delta_rule: bool) -> tuple[Tensor, Tensor]:
    """`state` is (batch, heads, key width, value width), and each term (batch, heads, 1, width)."""
    query, key, value, log_decay, beta = terms
    if log_decay is not None:
        state = transposed(ops.exp(log_decay)) * state
    if delta_rule:
        value = value - key @ state
    state = state + transposed(key) * (beta * value)
    return query @ state, state


def naive(terms: Terms, state: Tensor, delta_rule: bool) -> tuple[Tensor, Tensor]:
    """The output, shaped as the values are, and the last state."""
    by_position = map_given(lambda x: ops.expand_dims(ops.swapaxes(x, 0, 1), 3), terms)
    output, state = in_order(partial(one_position, delta_rule=delta_rule), state, by_position)
    return ops.swapaxes(ops.squeeze(output, 3), 0, 1), state
