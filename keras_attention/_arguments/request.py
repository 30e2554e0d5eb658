"""The arguments of a call, those of its queries and those of its memory, and the result's form."""

from typing import Any, NamedTuple

from keras import ops

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.segments import check_segments
from keras_attention._backend.keras_private import set_keras_mask
from keras_attention._backend.modes import is_ragged, to_ragged
from keras_attention._backend.tensors import Shape, Tensor


class Source(NamedTuple):
    value: Tensor
    key: Tensor | None = None
    value_mask: Tensor | None = None
    key_mask: Tensor | None = None

    @property
    def shapes(self) -> tuple[Shape, Shape]:
        """Of the values and of the keys."""
        return inputs.shape_of(self.value), inputs.shape_of(
            self.value if self.key is None else self.key
        )


class Request(NamedTuple):
    query: Tensor
    query_mask: Tensor | None = None
    attention_mask: Tensor | None = None
    attention_bias: Tensor | None = None
    query_offset: Tensor | None = None
    segment_ids: Any = None
    use_causal_mask: bool = False
    return_attention_scores: bool = False
    training: bool | None = None

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> "Request":
        return cls(**{name: arguments[name] for name in cls._fields if name in arguments})

    @property
    def one_step(self) -> bool:
        return len(inputs.shape_of(self.query)) == 2

    def check(self, query: Shape, memory: Shape, heads: int | None, positional: bool) -> None:
        """Against the shapes of the query and of the memory, as sequences."""
        inputs.check_query(query, memory)
        inputs.check_padding_mask("query_mask", self.query_mask, query)
        batch = inputs.output_batch(query, memory)
        scores = (batch, heads or 1, 1 if self.one_step else query[1], memory[1])
        inputs.check_pairwise("attention_mask", self.attention_mask, scores, bool(heads))
        inputs.check_pairwise("attention_bias", self.attention_bias, scores, bool(heads))
        if self.segment_ids is not None:
            check_segments(self.segment_ids, scores[0], *scores[2:])
        inputs.check_offset(self.query_offset, batch)
        if self.one_step and (positional or self.use_causal_mask) and self.query_offset is None:
            rule = (
                "give the position of a one-step query that uses a causal mask, a sliding window, "
                "a position bias or rotary positions"
            )
            checks.refuse("query_offset", rule, None)

    def result(
        self,
        output: Tensor,
        state: list[Any],
        weights: Tensor,
        mask: Tensor | None,
        has_heads: bool,
    ) -> Any:
        """In the query's form (one step, ragged or masked), then any state, then any weights."""
        if self.one_step:
            output, mask = ops.squeeze(output, 1), None if mask is None else ops.squeeze(mask, 1)
        if is_ragged(self.query):
            output = to_ragged(output, like=self.query)
        elif mask is not None:
            set_keras_mask(output, mask)
        if not self.return_attention_scores:
            return (output, *state) if state else output
        weights = ops.squeeze(weights, 2) if self.one_step else weights
        return output, *state, weights if has_heads else ops.squeeze(weights, 1)
