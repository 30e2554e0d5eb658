"""Scaled dot-product attention."""

from typing import Any

from keras_attention._core.checks import refuse_shape
from keras_attention._core.tensors import Shape
from keras_attention._layers.built_in import BuiltInAttention
from keras_attention._layers.layer import register


@register
class ScaledDotProductAttention(BuiltInAttention):
    """softmax(q·k / √d) v (Vaswani et al., 2017), with no projections.

    Args:
        scale: `True` divides scores by the square root of the key width, `False` leaves them, a
            positive number multiplies them, and `"learned"` trains the factor.
        dropout: The share of weights that is dropped in training.
        soft_cap: If c, a scaled score s becomes c·tanh(s/c).
        sliding_window: If w, a query reads keys at most w - 1 positions from its own.
        implementation: `"plain"`, `"tiled"` (linear memory) or `"auto"`.
        seed: Seeds dropout.

    Example:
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
        implementation: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            scale=scale,
            dropout=dropout,
            soft_cap=soft_cap,
            sliding_window=sliding_window,
            implementation=implementation,
            seed=seed,
            **kwargs,
        )

    def _check_shapes(self, query: Shape, value: Shape, key: Shape) -> None:
        super()._check_shapes(query, value, key)
        if query[-1] != key[-1]:
            rule = (
                f"have the width of the keys, {key[-1]}, for a dot product; project one of them "
                "with `Dense`, or use `LuongAttention`"
            )
            refuse_shape("query", rule, query)

    def get_config(self) -> dict[str, Any]:
        names = ("soft_cap", "sliding_window", "implementation")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
