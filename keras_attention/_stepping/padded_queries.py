"""Notices the padding at which no cache can follow Keras's attention.

That layer gives a query that can read nothing the mean of all the values, later ones too. Such an
output is harmless only while it stays at its padded position, and nobody reads it there.
"""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_attention._backend.portable import places
from keras_attention._backend.tensors import Tensor, dtype_of
from keras_attention._core.masks import all_of
from keras_attention._hooks.tap import Call
from keras_attention._stepping.plan import Plan
from keras_attention._stepping.refusals import name_of
from keras_attention._stepping.sites import Site, visiting
from keras_attention._stepping.strategies.attention import (
    CachedAttention,
    KerasSelfAttention,
    joined_mask,
    readable,
)
from keras_attention._stepping.strategies.general import Recompute

MASKS = ("query_mask", "value_mask", "key_mask")
# The attention to watch. True if any padding matters, and False if only that at the start does.
Risks = dict[Site, bool]


def risky_attention(plan: Plan, ignores_padded_outputs: bool) -> Risks:
    risks = {}
    for site in filter(averages_at_padding, plan.root.walk()):
        holder = next(x for x in (site, *site.ancestors()) if x.is_in_use)
        later = [x for x in plan.served if x.number > site.number]
        if holder is not site and not isinstance(holder.strategy, Recompute):
            continue  # an encoder's, or a block's that has a cache of its own
        if holder is not site or any(map(may_read_padding, later)):
            risks[site] = True
        elif not ignores_padded_outputs:
            pairs = site.label_of("attention_mask")
            risks[site] = bool(site.label_of("query_mask") or (pairs and -2 in pairs.sides))
    return risks


def averages_at_padding(site: Site) -> bool:
    """With dropout, or if it is asked for its weights, it gives zeros there, as a cache does."""
    is_like_keras = isinstance(site.first_strategy, KerasSelfAttention) or (
        isinstance(site.first_strategy, CachedAttention)
        and getattr(site.layer, "keras_masks", False)
    )
    if not is_like_keras or site.record.call.arguments.get("return_attention_scores"):
        return False
    return not site.layer.dropout and has_a_mask(site)


def has_a_mask(site: Site) -> bool:
    given = zip(site.flow.given, site.flow.labels, strict=True)
    return any(label and label.is_data and dtype_of(x) == "bool" for x, label in given)


def may_read_padding(site: Site) -> bool:
    return site.strategy.reads_the_past and not (site.strategy.obeys_masks and has_a_mask(site))


def why_padding_fails(risks: Risks) -> str:
    return (
        f"{name_of(next(iter(risks)).layer)} gives a padded position the mean of all the values, "
        "later ones too, which no cache can know."
    )


class PaddingWatch:
    """A `Watch` for one pass that starts at each row's position `start`."""

    def __init__(self, risks: Risks, start: Tensor) -> None:
        self.risks, self.start, self.is_sound = risks, start, None

    def __call__(self, site: Site, call: Call, serve: Callable[[], Any]) -> Any:
        if site in self.risks:
            every = ops.ones(ops.shape(call.arguments["query"])[:2], "bool")
            real = readable(call, all_of(every, joined_mask(call, *MASKS)))
            if not self.risks[site]:
                real |= ops.expand_dims(self.start, 1) + places(ops.shape(real)[1]) > 0
            self.is_sound = all_of(self.is_sound, ops.all(real, axis=1))
        if site.is_in_use and not isinstance(site.strategy, Recompute):
            return serve()
        with visiting(site.children, lambda inner, own: self(inner, own, own.run)):
            return serve()
