"""Scaled dot-product attention."""

from typing import Any

from keras import ops

from keras_attention._arguments.checks import refuse_shape
from keras_attention._arguments.inputs import shape_of
from keras_attention._arguments.request import Request, Source
from keras_attention._backend.tensors import Shape, Tensor, widen
from keras_attention._base.attention_base import AttentionBase
from keras_attention._base.layer import register
from keras_attention._base.memory import MemoryLayout, PreparedMemory
from keras_attention._core.attention import attention
from keras_attention._core.heads import one_head
from keras_attention._core.scores import DotProduct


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
            **kwargs,
        )

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        check_heads(query_shape, value_shape, key_shape or value_shape)
        query_width, _, key_width = self._read_widths(query_shape, value_shape, key_shape)
        if query_width != key_width:
            rule = (
                f"have the width of the keys, {key_width}, for a dot product; project one of them "
                "with `Dense`, or use `LuongAttention`"
            )
            refuse_shape("query", rule, query_shape)
        super().build(query_shape, value_shape, key_shape)

    def score(self, query: Tensor, key: Tensor) -> Tensor:
        """The scores before scaling: (batch, queries, keys)."""
        query, key = map(widen, self._score_inputs(query, key))
        return ops.matmul(query, ops.swapaxes(key, -1, -2))

    def _keys_and_values(self, key: Tensor, value: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        return with_heads(key), with_heads(value)

    def _attend(
        self, query: Tensor, memory: PreparedMemory, at: Tensor, **rules: Any
    ) -> tuple[Tensor, Tensor]:
        heads = with_heads(query)
        check_heads(heads.shape, memory.value.shape, memory.key.shape)
        mix, weights = attention(heads, memory.key, memory.value, score=DotProduct(), **rules)
        return mix if heads is query else ops.squeeze(mix, 1), weights

    # The heads axis.

    def _as_sequence(self, shape: Shape) -> Shape:
        return (shape[0], *shape[2:]) if len(shape) == 4 else shape

    def _heads_for(self, query: Shape) -> int | None:
        return query[1] if len(query) == 4 else None

    def _marks_output(self, request: Request) -> bool:
        return not self._heads_for(shape_of(request.query))  # later layers would misread it

    @property
    def _layout(self) -> MemoryLayout:
        return super()._layout._replace(heads=None)

    def _check_call(self, request: Request, source: Source) -> None:
        check_heads(shape_of(request.query), *source.shapes)
        super()._check_call(request, source)

    def get_config(self) -> dict[str, Any]:
        own = {"soft_cap": self.soft_cap, "sliding_window": self.sliding_window}
        return {**super().get_config(), **own}


def with_heads(x: Tensor) -> Tensor:
    return x if len(x.shape) == 4 else one_head(x)


def check_heads(query: Shape, value: Shape, key: Shape) -> None:
    ranks = {len(shape) for shape in (query, value, key)}
    if 4 not in ranks:
        return
    if ranks != {4}:
        rule = (
            f"have a heads axis only if `value`, {value}, and `key`, {key}, have one too; flatten "
            "a grid to one axis with `keras.layers.Reshape`"
        )
        refuse_shape("query", rule, query)
    if not query[1] or not value[1] or query[1] % value[1] or key[1] != value[1]:
        rule = f"have a known number of heads that is `key`'s, {key[1]}, and divides `query`'s,"
        refuse_shape("value", f"{rule} {query[1]}", value)
