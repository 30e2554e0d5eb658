"""Recurrent layers and stateful attention, carried by their states."""

from typing import Any

from keras import ops, tree

from keras_attention._backend.keras_private import set_keras_mask, with_attributes
from keras_attention._backend.scan import scan
from keras_attention._backend.tensors import Nest, Tensor, dtype_of
from keras_attention._core.masks import all_of
from keras_attention._hooks.tap import Call
from keras_attention._layers.recurrent import cells
from keras_attention._layers.recurrent.loop import by_step
from keras_attention._stepping.rnn_loop import as_list, run_cell
from keras_attention._stepping.sites import Site
from keras_attention._stepping.strategies.attention import attend, joined_mask, pairs_of, prepare
from keras_attention._stepping.strategies.general import SiteCache, WithState


def up_to(read: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
    """A mask that stops each row's states where its first step will begin."""
    early = ops.arange(ops.shape(x)[1], dtype="int32") < ops.expand_dims(read, 1)
    return all_of(early, None if mask is None else ops.cast(mask, "bool"))


class Recurrence(WithState):
    """The loop of a `keras.layers.RNN`."""

    label = "by its state"

    def prefill(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        result = call.run(mask=up_to(read, call.arguments["sequences"], call.arguments["mask"]))
        return result, SiteCache(as_list(result[2]))

    def begin(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        cache = SiteCache(as_list(call.arguments["initial_state"]))
        return self.step(site, call, cache, None)[0], cache

    def step(self, site: Site, call: Call, cache: SiteCache, at: Tensor) -> tuple[Any, Nest]:
        layer, x, mask = call.layer, call.arguments["sequences"], call.arguments["mask"]

        last = None if mask is None else cells.top_state(layer.cell, cache.state)
        spec = (ops.shape(x)[0], *site.example[0].shape[1:]), dtype_of(site.example[0])
        result = run_cell(layer, x, cache.state, mask, last, spec)
        return result, result[2]


class StatefulCrossAttention(WithState):
    label = "by its state, from a prepared memory"

    def prefill(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        memory, given = prepare(call), call.arguments
        mask = up_to(read, given["query"], given.get("query_mask"))
        first = call.layer.get_initial_state(memory)
        _, state, *_ = attend(call, memory, 0, state=first, query_mask=mask)
        return call.run(), SiteCache(state, memory)

    def step(self, site: Site, call: Call, cache: SiteCache, at: Tensor) -> tuple[Any, Nest]:
        mask = pairs_of(call)
        output, state, *weights = attend(
            call, cache.rows, at[:, 0], state=cache.state, attention_mask=mask
        )
        return (output, *weights) if weights else output, state


class AttentionRecurrence(WithState):
    """`AttentionRNN`."""

    label = StatefulCrossAttention.label

    @staticmethod
    def as_asked(call: Call, output: Tensor, states: Nest, weights: list[Tensor]) -> Any:
        set_keras_mask(output, call.arguments.get("inputs_mask"))
        extras = (*(states if call.layer.return_state else ()), *weights)
        return (output, *extras) if extras else output

    def prefill(self, site: Site, call: Call, read: Tensor, size: Tensor) -> tuple[Any, SiteCache]:
        given = call.arguments
        mask = up_to(read, given["inputs"], given.get("inputs_mask"))
        output, *rest = call._replace(layer=with_attributes(call.layer, return_state=True)).run(
            inputs_mask=mask
        )
        weights = [rest.pop()] if given.get("return_attention_scores") else []
        mask = joined_mask(call, "memory_mask", "key_mask")
        prepared = call.layer.attention.prepare(given["memory"], given.get("key"), mask)
        return self.as_asked(call, output, rest, weights), SiteCache(rest, prepared)

    def step(self, site: Site, call: Call, cache: SiteCache, at: Tensor) -> tuple[Any, Nest]:
        given = call.arguments
        x, asked = given["inputs"], given.get("return_attention_scores", False)
        mask = given.get("inputs_mask")
        named = {
            "x": x,
            "at": at,
            "mask": None if mask is None else ops.cast(mask, "float32"),
            "attention_mask": by_step(given.get("attention_mask"), "bool", ops.shape(x)[1]),
            "attention_bias": by_step(given.get("attention_bias"), "float32", ops.shape(x)[1]),
        }
        named = {name: x for name, x in named.items() if x is not None}

        def one(_: Tensor, states: Nest, inputs: list[Tensor]) -> tuple[Nest, list[Tensor]]:
            own = dict(zip(named, inputs, strict=True))
            set_keras_mask(x := own.pop("x"), own.pop("mask") > 0 if "mask" in own else None)
            options = {"query_offset": own.pop("at"), "return_attention_scores": asked}
            output, states, *weights = call.layer.step(x, states, cache.rows, **options, **own)
            return states, [output, *weights]

        example, (batch, keys) = tree.flatten(site.example), ops.shape(cache.rows.mask)
        specs = [((batch, example[0].shape[-1]), dtype_of(example[0]))]
        if asked:
            specs.append(((batch, *example[-1].shape[1:-2], keys), dtype_of(example[-1])))
        states, (output, *weights) = scan(one, cache.state, [*named.values()], specs, call.layer)
        weights = [ops.moveaxis(x, 1, -2) for x in weights]
        return self.as_asked(call, output, states, weights), states
