"""The middle of a call: from projected queries, keys and values to the mix and the weights."""

from typing import NamedTuple

from keras_attention._arguments.checks import refuse_shape
from keras_attention._backend.tensors import Tensor, dtype_of, widen
from keras_attention._core.dropout import Dropout
from keras_attention._core.kernels import kernel_for
from keras_attention._core.problem import Modifier, Problem, Score


class Attend(NamedTuple):
    """One call's masks, scale and dropout. Calling it applies them."""

    score: Score
    scale: Tensor | bool | None = None  # a factor, or True for 1/√(key width)
    modifiers: tuple[Modifier, ...] = ()
    dropout: Dropout | None = None
    implementation: str = "plain"
    needs_weights: bool = False
    # The queries before their projection, with zeros for padding, and what is known of them.
    query: Tensor = None
    query_mask: Tensor | None = None
    positions: Tensor = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor | None) -> tuple[Tensor, Tensor]:
        """All are (batch, heads, length, width). The weights may be None unless they are needed."""
        problem = self.problem(query, key, value)
        return kernel_for(problem, self.implementation).run(problem, self.implementation)[:2]

    def problem(self, query: Tensor, key: Tensor, value: Tensor | None) -> Problem:
        score, value = self.score, key if value is None else value
        if not query.shape[1] or not key.shape[1] or query.shape[1] % key.shape[1]:
            rule = f"have a known number of heads that divides `query`'s, {query.shape[1]}"
            refuse_shape("key", rule, key.shape)
        # bfloat16 has float32's range, so its products cannot overflow. Those of float16 can.
        if not (score.is_dot_product and dtype_of(query) == dtype_of(key) == "bfloat16"):
            query, key = widen(query), widen(key)
        if self.scale is not None:
            factor = key.shape[-1] ** -0.5 if self.scale is True else self.scale
            score, query = score.scaled(query, factor)
        return Problem(query, key, value, score, self.modifiers, self.dropout, self.needs_weights)
