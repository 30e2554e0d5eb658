"""The inputs that one `AttentionBase` layer expects, and the checks of a call against them."""

from dataclasses import dataclass
from typing import Any

from keras_attention._arguments import checks, inputs
from keras_attention._arguments.positions import check_positions
from keras_attention._arguments.request import MemoryArguments, QueryArguments
from keras_attention._arguments.segments import check_segments
from keras_attention._backend.modes import is_ragged
from keras_attention._backend.tensors import Shape, same_shape, static_shape


@dataclass
class Expected:
    """The checks read shapes and dtypes only, so they also run on `keras.Input`s."""

    heads: int | None  # None if the weights have no heads axis
    heads_in_inputs: bool  # whether inputs may be (batch, heads, length, width)
    takes_positions: bool  # whether the projections use `positions`
    query_width: int | None = None  # each is known once the layer is built
    value_width: int | None = None
    key_width: int | None = None

    def as_sequence(self, shape: Shape) -> Shape:
        """An input's shape without its heads axis, if it has one."""
        return (shape[0], *shape[2:]) if self.heads_in_inputs and len(shape) == 4 else shape

    def heads_of(self, query: Shape) -> int | None:
        return query[1] if self.heads_in_inputs and len(query) == 4 else self.heads

    def build(self, query: Shape, value: Shape, key: Shape) -> None:
        if self.heads_in_inputs:
            inputs.check_heads(query, value, key)
        shapes = map(self.as_sequence, (query, value, key))
        self.query_width, self.value_width, self.key_width = inputs.read_widths(*shapes)

    def check_call(
        self, queries: QueryArguments, memory: MemoryArguments, positional: bool
    ) -> None:
        if self.heads_in_inputs:
            inputs.check_heads(static_shape(queries.query), *memory.shapes)
        value = self.check_memory(memory)
        self.check_queries(queries, value, positional)
        query = self.as_sequence(static_shape(queries.query))
        if queries.positions is not None and not same_shape(query[1:-1], value[1:-1]):
            rule = (
                f"have the length of `query`, {query}, because both use the same `positions`. For "
                "cross-attention, pass the keys' positions to `prepare` and the queries' to "
                "`attend`"
            )
            checks.refuse_shape("value", rule, value)

    def check_positions(self, positions: Any, of: Shape) -> None:
        if positions is None:
            return
        if not self.takes_positions:
            raise ValueError(
                "`positions` would have no effect, because this layer has no rotary positions. "
                "Create the layer with `rotary=...`, or in a subclass pass `uses_positions=True`. "
                "To shift masks, windows and position biases, use `query_offset`."
            )
        check_positions(positions, of)

    def check_step(self, queries: QueryArguments, new: MemoryArguments, cache: Shape) -> None:
        if is_ragged(queries.query):
            rule = "be dense: pad prompts on the left, and give `mask`"
            checks.refuse("x", rule, type(queries.query))
        x, (value, key) = (
            self.as_sequence(static_shape(queries.query)),
            map(self.as_sequence, new.shapes),
        )
        inputs.check_sequence("x", x, or_one_step=True)
        inputs.check_batch("x", x, "cache", cache)
        inputs.check_padding_mask("mask", queries.query_mask, x)
        inputs.check_padding_mask("value_mask", new.value_mask, x)
        inputs.check_width("x", x, self.query_width)
        for name, shape, width in (
            ("value", value, self.value_width),
            ("key", key, self.key_width),
        ):
            inputs.check_width("x" if shape == x else name, shape, width)
            if not same_shape(shape[:-1], x[:-1]):
                checks.refuse_shape(name, f"have the batch size and length of `x`, {x}", shape)
        self.check_queries(queries, cache, positional=True)

    def check_memory(self, memory: MemoryArguments) -> Shape:
        """Checks the keys, values and their masks. Returns the values' shape without heads."""
        value, key = map(self.as_sequence, memory.shapes)
        inputs.check_memory(value, key)
        inputs.check_width("value", value, self.value_width)
        inputs.check_width("key", key, self.key_width)
        inputs.check_padding_mask("value_mask", memory.value_mask, value)
        inputs.check_padding_mask("key_mask", memory.key_mask, key)
        return value

    def check_queries(self, given: QueryArguments, memory: Shape, positional: bool) -> None:
        """`memory` is a shape that begins (batch, keys). `positional` layers need the offset."""
        whole = static_shape(given.query)
        query, heads = self.as_sequence(whole), self.heads_of(whole)
        inputs.check_query(query, memory)
        inputs.check_padding_mask("query_mask", given.query_mask, query)
        batch, one_step = inputs.output_batch(query, memory), len(query) == 2
        scores = (batch, heads or 1, 1 if one_step else query[1], memory[1])
        if given.attention_mask is not None:
            inputs.check_pairwise("attention_mask", given.attention_mask, scores, bool(heads))
        if given.attention_bias is not None:
            inputs.check_pairwise("attention_bias", given.attention_bias, scores, bool(heads))
        if given.segment_ids is not None:
            check_segments(given.segment_ids, batch, *scores[2:])
        self.check_positions(given.positions, (batch, *query[1:]))
        if given.query_offset is not None:
            inputs.check_offset(given.query_offset, batch)
        elif one_step and (positional or given.use_causal_mask):
            rule = (
                "give the position of a one-step query that uses a causal mask, a sliding window, "
                "a position bias or rotary positions"
            )
            checks.refuse("query_offset", rule, None)
        inputs.check_width("query", query, self.query_width)
