"""Runs a model by its sites' strategies: once on the prompts, and then a position at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import tree

from keras_attention._backend.keras_private import set_keras_mask
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._generation.step.sites import LAYER_CALL, Site, tapping_every_call, visiting
from keras_attention._generation.strategies.declared import DeclaredStep
from keras_attention._generation.strategies.general import Recompute, SiteCache
from keras_attention._hooks.tap import Call

# Stands around each call in a trial: `watch(site, call, serve)`, where `serve()` gives the result.
Watch = Callable[[Site, Call, Callable[[], Any]], Any]


class Plan(NamedTuple):
    roots: dict[Any, Site]  # the model's own call

    @property
    def root(self) -> Site:
        return next(iter(self.roots.values()))

    @property
    def served(self) -> list[Site]:
        return [site for site in self.root.in_use() if site.strategy is not None]

    @property
    def needs_whole_length(self) -> bool:
        return any(site.strategy.needs_whole_length(site) for site in self.served)

    @property
    def sees_whole_length(self) -> bool:
        """Whether some call runs on all positions, and so may have a table that ends."""
        return self.needs_whole_length or any(
            isinstance(x.strategy, Recompute | DeclaredStep) for x in self.served
        )

    def prefill(
        self, run: Callable[[], Any], read: Tensor, capacity: Tensor, watch: Watch | None = None
    ) -> dict[int, SiteCache]:
        """`run` calls the model on the prompts."""
        caches = {}

        def serve(site: Site, call: Call) -> Any:
            result, caches[site.number] = site.strategy.prefill(site, call, read, capacity)
            return result

        self._run(run, serve, watch)
        return caches

    def step(
        self,
        run: Callable[[], Any],
        caches: dict[int, SiteCache],
        position: Tensor,
        watch: Watch | None = None,
    ) -> tuple[Any, dict[int, Nest]]:
        """`run` calls the model on one token a row. Returns its result, and the new states."""
        states = {number: x.state for number, x in caches.items()}

        def serve(site: Site, call: Call) -> Any:
            result, states[site.number] = site.strategy.step(
                site, call, caches[site.number], position
            )
            # Keras's attention erases its inputs' masks, and later layers rely on it.
            for x, erased in zip(tree.flatten(call.arguments), site.erased, strict=False):
                if erased:
                    set_keras_mask(x, None)
            return result

        return self._run(run, serve, watch), states

    def _run(
        self, run: Callable[[], Any], serve: Callable[[Site, Call], Any], watch: Watch | None
    ) -> Any:
        def handle(site: Site, call: Call) -> Any:
            def own_way() -> Any:
                if site.strategy is not None:
                    return serve(site, call)
                with visiting(site.children, handle):
                    return call.run()

            return own_way() if watch is None else watch(site, call, own_way)

        with tapping_every_call(), visiting(self.roots, handle):
            return run()

    def describe(self) -> list[tuple[str, str]]:
        """Each layer's name, indented by its depth, and how it is computed."""

        def rows(site: Site, depth: int) -> list[tuple[str, str]]:
            # A site inside the layer, such as its attention's, speaks for the layer.
            inner = (x for x in site.children.values() if x.method != LAYER_CALL and x.strategy)
            speaker = site if site.strategy else next(inner, site)
            label = speaker.strategy.label if speaker.strategy else "at each step"
            remarks = dict.fromkeys(x.remark for x in (site, speaker) if x.remark)
            own = "  " * depth + site.layer.name, ": ".join([label, *remarks])
            if speaker.strategy or not any(
                x.strategy or x.remark for x in site.in_use() if x is not site
            ):
                is_layer = site.method == LAYER_CALL and isinstance(site.layer, keras.Layer)
                return [own] if is_layer or isinstance(speaker.strategy, Recompute) else []
            return [own, *(row for x in site.children.values() for row in rows(x, depth + 1))]

        return rows(self.root, 0)
