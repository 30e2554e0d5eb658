"""The middle of a call: from projected queries, keys and values to the mix and the weights."""

from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from keras_attention._arguments.checks import refuse_shape
from keras_attention._backend.tensors import Tensor, dtype_of, widen
from keras_attention._core.attention import attention, with_sinks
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
    sinks: Tensor | None = None  # (heads,)
    attend_heads: Callable[..., tuple[Tensor, Tensor]] | None = None  # a layer's, to go through
    is_whole_call: bool = False  # or else the memory is a cache, or was prepared
    only_scores: bool = False  # whether the scores come back in place of the weights

    def __call__(self, query: Tensor, key: Tensor, value: Tensor | None) -> tuple[Tensor, Tensor]:
        """All are (batch, heads, length, width). The weights may be None unless they are needed."""
        if self.attend_heads is not None:
            # The scale goes by these queries, whatever the layer makes of them.
            scale = query.shape[-1] ** -0.5 if self.scale is True else self.scale
            return self.attend_heads(
                self._replace(attend_heads=None, scale=scale), query, key, value
            )
        problem = self.problem(query, key, value)
        if self.only_scores:
            scores = problem.score(widen(problem.query), widen(problem.key))
            return attention(problem, scores).mix, scores
        result = kernel_for(problem, self.implementation).run(problem, self.implementation)
        return (result if self.sinks is None else with_sinks(result, self.sinks))[:2]

    def problem(self, query: Tensor, key: Tensor, value: Tensor | None) -> Problem:
        score, value = self.score, key if value is None else value
        if not query.shape[1] or not key.shape[1] or query.shape[1] % key.shape[1]:
            rule = f"have a known number of heads that divides `query`'s, {query.shape[1]}"
            refuse_shape("key", rule, key.shape)
        # bfloat16 has float32's range, so its products cannot overflow. Those of float16 can.
        if not (score.is_dot_product and dtype_of(query) == dtype_of(key) == "bfloat16"):
            query, key = widen(query), widen(key)
        if isinstance(self.scale, int | float):
            factor = key.shape[-1] ** -0.5 if self.scale is True else self.scale
            score, query = score.scaled(query, factor)
        elif self.scale is not None:  # its gradient is a long sum, which bfloat16 would spoil
            score, scaled = score.scaled(widen(query), self.scale)
            query = ops.cast(scaled, dtype_of(query))
        needs = {"needs_weights": self.needs_weights, "needs_log_sum_exp": self.sinks is not None}
        return Problem(query, key, value, score, self.modifiers, self.dropout, **needs)
