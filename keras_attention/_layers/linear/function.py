"""`ka.ops.linear_attention`: the recurrence, for use inside a layer of one's own."""

from typing import Any

import keras
from keras import ops

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.failures import expect, nan_on_failure
from keras_attention._arguments.segments import check_own_segments, document_starts
from keras_attention._backend.tensors import (
    Tensor,
    as_tensor,
    dynamic_shape,
    same_shape,
    wide_dtype,
)
from keras_attention._base.layer import register
from keras_attention._core.linear.attention import as_terms, mix
from keras_attention._core.linear.recurrence import Terms


@nan_on_failure
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    delta_rule: bool = False,
    scale: Tensor | None = None,
    state: Tensor | None = None,
    mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes causal linear attention, which sums up the past in a state of fixed size.

    Each head has a state matrix S. At each position, with query q, key k and value v:

        S ← exp(log_decay) · S
        S ← S + β · k (v - Sᵀk)ᵀ        without `delta_rule`, S ← S + β · k vᵀ
        output = scale · Sᵀq

    Time and memory grow linearly with the length. With a decay and the delta rule, this is the
    recurrence of Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024). The `LinearAttention` layer
    adds the projections around it.

    Args:
        query: (batch, length, heads, key width). Queries and keys may have fewer heads than the
            values; consecutive value heads then share one.
        key: A tensor with the shape of `query`. For the delta rule, normalize the keys to length 1:
            the rule is stable only while β·|k|² is between 0 and 2.
        value: (batch, length, heads, value width).
        log_decay: The logarithm of the fraction of S that is kept at each position. It must be at
            most 0. Its shape is (batch, length, heads), or (batch, length, heads, key width) to
            give each row of S its own decay. By default, S does not decay.
        beta: β, the strength with which each position writes to S. Its shape is
            (batch, length, heads). The default is 1.
        delta_rule: Whether a write replaces the value that S holds for its key. Otherwise the write
            is added to that value.
        scale: The factor that multiplies the output. The default is 1/√(key width).
        state: S before the first position, (batch, heads, key width, value width). The default is
            zeros. To continue a sequence, pass the state that the previous call returned.
        mask: (batch, length), False at padding. A padded position leaves S unchanged and gets an
            output of zeros. Its inputs may hold NaN.
        segment_ids: For packed sequences: integers of shape (batch, length). S is reset to zeros
            wherever the id changes.

    Returns:
        The pair `(output, state)`. The output has the shape of `value`. The state is S after the
            last position, in float32 or wider.

    Examples:
        >>> x = np.ones((1, 3, 1, 1), "float32")
        >>> output, state = ka.ops.linear_attention(x, x, x)
        >>> output.numpy().ravel().tolist(), tuple(state.shape)
        ([1.0, 2.0, 3.0], (1, 1, 1, 1))
    """
    delta_rule = checks.flag("delta_rule", delta_rule)
    query, key, value = map(as_tensor, (query, key, value))
    log_decay, beta, state = (None if x is None else as_tensor(x) for x in (log_decay, beta, state))
    check_shapes(query, key, value, log_decay, beta, state)
    mask = None if mask is True else mask
    inputs.check_padding_mask("mask", mask, tuple(value.shape[:3]))
    check_own_segments(segment_ids, *value.shape[:2])
    named = {"log_decay": log_decay, "beta": beta, "scale": scale, "state": state}
    named |= {"mask": mask, "segment_ids": segment_ids}
    if any(isinstance(x, keras.KerasTensor) for x in (query, key, value, *named.values())):
        return tuple(LinearAttentionNode(delta_rule)(query, key, value, **named))

    dtype = inputs.common_dtype(query, key, value)
    wide, (batch, length, heads, _) = wide_dtype(dtype), dynamic_shape(value)

    def as_term(x: Tensor) -> Tensor:
        return ops.cast(x if len(x.shape) == 4 else ops.expand_dims(x, 3), wide)

    factor = key.shape[3] ** -0.5 if scale is None else scale
    factor = ops.convert_to_tensor(float(factor) if checks.is_number(factor) else factor, wide)
    given = Terms(
        as_term(query),
        as_term(key),
        as_term(value),
        None if log_decay is None else as_term(log_decay),
        ops.ones((batch, length, heads, 1), wide) if beta is None else as_term(beta),
    )
    mask = None if mask is None else inputs.read_mask(mask)
    starts = None if segment_ids is None else document_starts(segment_ids, mask, batch, length)
    terms = as_terms(given, mask, starts)
    if log_decay is not None:
        message = "`log_decay` must be at most 0: it is the log of the fraction of the state kept."
        fades = ops.logical_not(ops.any(ops.greater(terms.log_decay, 0)))
        terms = terms._replace(log_decay=expect(fades, message, then=terms.log_decay))
    output, state = mix(terms, None if state is None else ops.cast(state, wide), delta_rule)
    return ops.cast(output * factor, dtype), state


def check_shapes(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Any, beta: Any, state: Any
) -> None:
    inputs.check_split_in_heads(query=query, key=key, value=value)
    if not same_shape(tuple(key.shape), tuple(query.shape)):
        checks.refuse_shape("key", f"have the shape of `query`, {tuple(query.shape)}", key.shape)
    batch, length, heads, width = value.shape
    if not same_shape((batch, length), tuple(key.shape[:2])) or heads % key.shape[2]:
        rule = (
            f"have the batch and length of `key`, {tuple(key.shape)}, and a multiple of its heads"
        )
        checks.refuse_shape("value", rule, value.shape)
    by_head = {"(batch, length, heads)": (batch, length, heads)}
    by_feature = {"(batch, length, heads, key width)": (batch, length, heads, key.shape[3])}
    matrices = {"(batch, heads, key width, value width)": (batch, heads, key.shape[3], width)}
    for name, x, allowed in (
        ("log_decay", log_decay, by_head | by_feature),
        ("beta", beta, by_head),
        ("state", state, matrices),
    ):
        if x is not None and not any(same_shape(tuple(x.shape), own) for own in allowed.values()):
            shapes = ", or ".join(f"{axes}, here {own}" for axes, own in allowed.items())
            checks.refuse_shape(name, f"have shape {shapes}", x.shape)


@register
class LinearAttentionNode(keras.Operation):
    """The function as a node of a functional model."""

    def __init__(self, delta_rule: bool, name: str | None = None) -> None:
        super().__init__(name=name)
        self.delta_rule = delta_rule

    def call(self, query: Tensor, key: Tensor, value: Tensor, **named: Any) -> Any:
        return linear_attention(query, key, value, delta_rule=self.delta_rule, **named)

    def compute_output_spec(self, query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Any:
        dtype, (batch, _, heads, width) = inputs.common_dtype(query, key, value), value.shape
        state = keras.KerasTensor((batch, heads, key.shape[3], width), wide_dtype(dtype))
        return keras.KerasTensor(value.shape, dtype), state

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "delta_rule": self.delta_rule}
