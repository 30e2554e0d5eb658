"""Scaled dot-product attention."""

from typing import Any

from keras_attention._arguments.checks import refuse_shape
from keras_attention._backend.tensors import Shape
from keras_attention._base.attention_base import AttentionBase
from keras_attention._base.layer import register


@register
class ScaledDotProductAttention(AttentionBase):
    """Attention that scores queries and keys by their dot product, with no learned projections.

        output = softmax(query·keyᵀ / √width) · value

    It is from Vaswani et al. (2017, section 3.2.1). Call it as `layer(query, value)`;
    `AttentionBase.call` describes the other arguments. Queries and keys must have the same width.

    The inputs may have a heads axis, (batch, heads, length, width). Keys and values may then have
    fewer heads than the queries, and consecutive query heads share one. Padding masks keep the
    shape (batch, length).

    Args:
        scale: How scores are scaled. `True` divides them by the square root of the key width, and
            `False` leaves them unscaled. A positive number multiplies them. `"learned"` makes the
            factor a trainable weight.
        implementation: `"plain"` builds the whole matrix of scores. `"tiled"` computes it in parts,
            so memory grows linearly with the length. `"auto"` chooses by the input's size.
        **kwargs: The other options of `AttentionBase`, such as `dropout`, `sliding_window` and
            `position_bias`, and standard layer arguments such as `name`.

    Examples:
        >>> layer = ka.ScaledDotProductAttention()
        >>> query, value = np.ones((2, 5, 8)), np.ones((2, 7, 8))
        >>> output, weights = layer(query, value, return_attention_scores=True)
        >>> tuple(output.shape), tuple(weights.shape)
        ((2, 5, 8), (2, 5, 7))
    """

    def __init__(
        self,
        *,
        scale: bool | float | str = True,
        implementation: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(scale=scale, implementation=implementation, num_heads="inputs", **kwargs)

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        super().build(query_shape, value_shape, key_shape)
        key_width = (key_shape or value_shape)[-1]
        if query_shape[-1] != key_width:
            rule = (
                f"have the width of the keys, {key_width}, for a dot product. Project the queries "
                "or the keys with `Dense`, or use `LuongAttention`"
            )
            refuse_shape("query", rule, query_shape)
