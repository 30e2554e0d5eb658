"""One attention computation, in the form that the plain and the tiled path both take."""

from typing import NamedTuple

from keras_attention._core.dropout import Dropout
from keras_attention._core.masks import Band, Masks
from keras_attention._core.tensors import Tensor


class Problem(NamedTuple):
    query: Tensor  # (batch, heads, queries, width), scaled if the score is a dot product
    key: Tensor  # (batch, key heads, keys, width)
    value: Tensor  # (batch, key heads, keys, value width)
    vector: Tensor | None  # (width,), scaled: makes the score additive
    masks: Masks
    band: Band
    soft_cap: float | None
    dropout: Dropout | None
