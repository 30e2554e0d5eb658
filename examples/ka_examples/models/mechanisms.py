"""The attention of a recurrent decoder, by the name that `--model` gives it."""

import functools
from collections.abc import Callable

import keras_attention as ka

# Text moves on by a key or two at a step. The defaults are for the frames of speech.
location = functools.partial(ka.LocationSensitiveAttention, filters=8, kernel_size=7)

# Each takes `units` and `scale`.
MECHANISMS: dict[str, Callable[..., ka.AttentionBase | None]] = {
    "bahdanau": ka.BahdanauAttention,
    "dot": lambda units, scale: ka.ScaledDotProductAttention(scale=scale),
    "multihead": lambda units, scale: ka.MultiHeadAttention(4, units // 4, scale=scale),
    "fixed": lambda units, scale: None,
    "location": location,
    "monotonic": ka.MonotonicAttention,
    "stepwise": functools.partial(ka.MonotonicAttention, stepwise=True),
    "coverage": functools.partial(ka.CoverageAttention, loss_weight=0.1),
}
