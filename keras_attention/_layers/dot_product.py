"""Scaled dot-product attention."""

from typing import Any

from keras_attention._arguments.checks import refuse_shape
from keras_attention._backend.tensors import Shape
from keras_attention._base.attention_base import AttentionBase
from keras_attention._base.layer import register


@register
class ScaledDotProductAttention(AttentionBase):
    """Attention with no projections (Vaswani et al., 2017, section 3.2.1).

        output = softmax(query·keyᵀ / √width) · value

    Inputs may have a heads axis, (batch, heads, length, width). Keys and values may then have fewer
    heads, each shared by consecutive query heads. Padding masks stay (batch, length).

    Args:
        scale: `True` divides scores by the square root of the key width, `False` leaves them, a
            positive number multiplies them, and `"learned"` trains the factor.
        dropout: The share of weights that is dropped in training.
        soft_cap: If c, a scaled score s becomes c·tanh(s/c).
        sliding_window: If w, a query reads keys at most w - 1 positions from its own.
        position_bias: A `PositionBias`, or a list of them, which is added to the scaled scores.
        implementation: `"plain"`, `"tiled"` (linear memory) or `"auto"`.
        seed: Seeds dropout.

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
        dropout: float = 0.0,
        soft_cap: float | None = None,
        sliding_window: int | None = None,
        position_bias: Any = None,
        implementation: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            scale=scale,
            dropout=dropout,
            soft_cap=soft_cap,
            sliding_window=sliding_window,
            position_bias=position_bias,
            implementation=implementation,
            seed=seed,
            num_heads="inputs",
            **kwargs,
        )

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        super().build(query_shape, value_shape, key_shape)
        key_width = (key_shape or value_shape)[-1]
        if query_shape[-1] != key_width:
            rule = (
                f"have the width of the keys, {key_width}, for a dot product; project one of them "
                "with `Dense`, or use `LuongAttention`"
            )
            refuse_shape("query", rule, query_shape)

    def get_config(self) -> dict[str, Any]:
        own = {"soft_cap": self.soft_cap, "sliding_window": self.sliding_window}
        return {**super().get_config(), **own}
