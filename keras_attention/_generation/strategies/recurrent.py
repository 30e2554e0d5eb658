"""Recurrent layers and stateful attention, carried by their states."""

from typing import Any

from keras import ops, tree

from keras_attention._backend.keras_private import set_keras_mask, view
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._core.masks import all_of, keep_rows
from keras_attention._generation.step.sites import Site
from keras_attention._generation.strategies.attention import attend, joined_mask, pairs_of, prepare
from keras_attention._generation.strategies.general import SiteCache, Strategy
from keras_attention._hooks.tap import Call
from keras_attention._layers.recurrent import cells


def up_to(read: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
    """A mask that stops each row's states where its first step will begin."""
    early = ops.arange(ops.shape(x)[1], dtype="int32") < ops.expand_dims(read, 1)
    return all_of(early, None if mask is None else ops.cast(mask, "bool"))


class Recurrence(Strategy):
    """The loop of a `keras.layers.RNN`."""

    label = "by its state"

    def prefill(
        self, site: Site, call: Call, read: Tensor, capacity: Tensor
    ) -> tuple[Any, SiteCache]:
        result = call.run(mask=up_to(read, call.arguments["sequences"], call.arguments["mask"]))
        return result, SiteCache(list(result[2]) if tree.is_nested(result[2]) else [result[2]])

    def step(self, site: Site, call: Call, cache: SiteCache, position: Tensor) -> tuple[Any, Nest]:
        layer, mask = call.layer, call.arguments["mask"]
        output, states = cells.advance(
            layer.cell, call.arguments["sequences"][:, 0], cache.state, False
        )
        real = None if mask is None else ops.reshape(ops.cast(mask, "bool"), (-1, 1))
        states = tree.map_structure(lambda x, old: keep_rows(real, x, old), states, cache.state)
        if real is not None:
            earlier = cells.top_state(layer.cell, cache.state)
            output = ops.where(
                real, output, ops.zeros_like(output) if layer.zero_output_for_mask else earlier
            )
        return (output, ops.expand_dims(output, 1), states), states


class StatefulCrossAttention(Strategy):
    label = "by its state, from a prepared memory"

    def prefill(
        self, site: Site, call: Call, read: Tensor, capacity: Tensor
    ) -> tuple[Any, SiteCache]:
        memory, given = prepare(call), call.arguments
        mask = up_to(read, given["query"], given.get("query_mask"))
        first = call.layer.get_initial_state(memory)
        _, state, *_ = attend(call, memory, 0, state=first, query_mask=mask)
        return call.run(), SiteCache(state, memory)

    def step(self, site: Site, call: Call, cache: SiteCache, position: Tensor) -> tuple[Any, Nest]:
        mask = pairs_of(call)
        output, state, *weights = attend(
            call, cache.rows, position, state=cache.state, attention_mask=mask
        )
        return (output, *weights) if weights else output, state


class Decoder(Strategy):
    """`AttentionRNN`."""

    label = StatefulCrossAttention.label

    @staticmethod
    def as_asked(call: Call, output: Tensor, states: Nest, weights: list[Tensor]) -> Any:
        set_keras_mask(output, call.arguments.get("inputs_mask"))
        extras = (*(states if call.layer.return_state else ()), *weights)
        return (output, *extras) if extras else output

    def prefill(
        self, site: Site, call: Call, read: Tensor, capacity: Tensor
    ) -> tuple[Any, SiteCache]:
        given = call.arguments
        mask = up_to(read, given["inputs"], given.get("inputs_mask"))
        output, *rest = call._replace(layer=view(call.layer, return_state=True)).run(
            inputs_mask=mask
        )
        weights = [rest.pop()] if given.get("return_attention_scores") else []
        mask = joined_mask(call, "memory_mask", "key_mask")
        prepared = call.layer.attention.prepare(given["memory"], given.get("key"), mask)
        return self.as_asked(call, output, rest, weights), SiteCache(rest, prepared)

    def step(self, site: Site, call: Call, cache: SiteCache, position: Tensor) -> tuple[Any, Nest]:
        given = call.arguments
        x, mask = given["inputs"][:, 0], given.get("inputs_mask")
        set_keras_mask(x, None if mask is None else ops.squeeze(mask, 1))
        names = ("return_attention_scores", "attention_mask", "attention_bias")
        options = {name: given[name] for name in names if name in given}
        output, states, *weights = call.layer.step(
            x, cache.state, cache.rows, query_offset=position, **options
        )
        weights = [ops.expand_dims(x, -2) for x in weights]
        return self.as_asked(call, ops.expand_dims(output, 1), states, weights), states
