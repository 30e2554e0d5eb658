"""Luong's "general" attention."""

from typing import Any

from keras import ops

from keras_attention._core.tensors import Tensor, project, widen
from keras_attention._layers.built_in import BuiltInAttention
from keras_attention._layers.layer import WeightOptions, register


@register
class LuongAttention(BuiltInAttention):
    """Scores by qW·k, the "general" score of Luong, Pham and Manning (2015).

    Its one weight is W (query width, key width). The paper's "dot" score is
    `ScaledDotProductAttention(scale=False)`.

    Args:
        scale: `True` divides scores by the square root of the key width, `False` leaves them, a
            positive number multiplies them, and `"learned"` trains the factor.
        dropout: The share of weights that is dropped in training.
        seed: Seeds dropout.

    Example:
        >>> tuple(ka.LuongAttention()(np.ones((2, 5, 3)), np.ones((2, 7, 8))).shape)
        (2, 5, 8)
    """

    def __init__(
        self,
        *,
        scale: bool | float | str = False,
        dropout: float = 0.0,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(scale=scale, dropout=dropout, implementation="plain", seed=seed, **kwargs)
        self._options = WeightOptions(locals())

    def _build_weights(self, query_width: int, value_width: int, key_width: int) -> None:
        self.kernel = self._options.add(self, "kernel", (query_width, key_width))

    def _project_query(self, query: Tensor, offset: Tensor | None) -> Tensor:
        projected = project(widen(query), self.kernel)
        return ops.expand_dims(projected, 1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._options.get_config()}
