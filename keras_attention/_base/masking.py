"""Turns a call's masks and biases into the modifiers that the kernels apply."""

from typing import Any

from keras_attention._arguments.inputs import read_pairwise
from keras_attention._arguments.options import QueryOptions
from keras_attention._arguments.segments import read_segments
from keras_attention._backend.portable import per_key, per_query
from keras_attention._backend.tensors import Tensor, wide_dtype
from keras_attention._base.position_bias import hides, members
from keras_attention._core.heads import transposed
from keras_attention._core.modifiers import Band, Bias, Mask, Pattern, Positional, SoftCap
from keras_attention._core.positions import positions
from keras_attention._core.problem import Modifier
from keras_attention._core.substitution import CurrentWeights


def modifiers_of(
    options: QueryOptions,
    shape: tuple[Tensor, ...],
    dtype: str,
    *,
    sliding_window: int | None,
    soft_cap: float | None,
    position_bias: Any,
    key_mask: Tensor | None = None,
    key_positions: Tensor | None = None,
) -> tuple[Modifier, ...]:
    """The modifiers of scores of this `shape`, (batch, heads, queries, keys), in their order.

    The padding masks must be boolean by now, and the offset int32. The keys are at 0, 1, 2…
    unless `key_positions` is given.
    """
    *_, queries, keys = shape
    is_banded = options.use_causal_mask or sliding_window is not None
    from_zero = options.query_offset is None and key_positions is None
    at = None
    if is_banded or position_bias is not None:
        at = positions(queries, options.query_offset)
        key_positions = transposed(positions(keys)) if key_positions is None else key_positions

    found: list[Modifier] = []
    if key_mask is not None:
        found.append(Mask(per_key(key_mask)))
    if options.query_mask is not None:
        found.append(Mask(per_query(options.query_mask)))
    if is_banded:
        found.append(Band.of(at, key_positions, options.use_causal_mask, sliding_window, from_zero))
    if options.segment_ids is not None:
        found.append(read_segments(options.segment_ids, queries, keys))
    if options.attention_mask is not None:
        found.append(Mask(read_pairwise(options.attention_mask, "bool", shape)))
    if soft_cap:
        found.append(SoftCap(soft_cap))
    if options.attention_bias is not None:
        found.append(Bias(read_pairwise(options.attention_bias, wide_dtype(dtype), shape)))
    for bias in members(position_bias):
        kind = Pattern if hides(bias) else Positional
        found.append(kind(at, key_positions, CurrentWeights(bias.weights), bias))
    return tuple(found)
