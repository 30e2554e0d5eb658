"""Runs a model by its sites' strategies: once on the prompts, and then on the next positions."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import tree

from keras_attention._backend.keras_private import set_keras_mask
from keras_attention._backend.tensors import Nest, Tensor
from keras_attention._hooks.tap import Call
from keras_attention._stepping.sites import (
    ARITHMETIC,
    LAYER_CALL,
    Site,
    tapping_every_call,
    visiting,
)
from keras_attention._stepping.strategies.general import Recompute, SiteCache

# Stands around each call: `watch(site, call, serve)`, where `serve()` gives the result.
Watch = Callable[[Site, Call, Callable[[], Any]], Any]


class Finished(BaseException):
    """Ends a pass early. Keras would wrap an `Exception`, and a layer might catch one."""


@dataclass(frozen=True, eq=False)
class Plan:
    key: Any  # of the model's own call
    root: Site

    def copy(self) -> "Plan":
        return Plan(self.key, self.root.copy())

    @property
    def served(self) -> list[Site]:
        return [site for site in self.root.in_use() if site.strategy is not None]

    @property
    def needs_whole_length(self) -> bool:
        return any(site.strategy.needs_whole_length(site) for site in self.served)

    @property
    def reach(self) -> int | None:
        """The size of a cache that never fills, or None if every one does."""
        reaches = [site.strategy.reach(site) for site in self.served]
        return None if None in reaches else max(reaches, default=0)

    def rewinds(self, batch: int, size: int) -> bool:
        return all(site.strategy.rewinds(site, batch, size) for site in self.served)

    def resized(self, states: dict[int, Nest], size: Tensor) -> dict[int, Nest]:
        return {x.number: x.strategy.resized(x, states[x.number], size) for x in self.served}

    def prefill(
        self,
        run: Callable[[], Any],
        read: Tensor,
        size: Tensor,
        watch: Watch | None = None,
        is_empty: bool = False,
    ) -> dict[int, SiteCache]:
        """`run` calls the model on the prompts. `is_empty` says that `read` is all zeros."""
        caches = {}

        def serve(site: Site, call: Call) -> Any:
            fill = site.strategy.begin if is_empty else site.strategy.prefill
            result, caches[site.number] = fill(site, call, read, size)
            return result

        if served := self.served:  # what follows the last, such as the logits, is of no use
            self._run(run, serve, watch, served[-1])
        return caches

    def step(
        self,
        run: Callable[[], Any],
        caches: dict[int, SiteCache],
        at: Tensor,
        watch: Watch | None = None,
    ) -> tuple[Any, dict[int, SiteCache]]:
        """`run` calls the model on the positions `at`. Returns its result, and the new caches."""
        new = dict(caches)

        def serve(site: Site, call: Call) -> Any:
            result, state = site.strategy.step(site, call, caches[site.number], at)
            new[site.number] = caches[site.number]._replace(state=state)
            # Keras's attention erases its inputs' masks, and later layers rely on it.
            for x, erased in zip(tree.flatten(call.arguments), site.record.erased, strict=False):
                if erased:
                    set_keras_mask(x, None)
            return result

        return self._run(run, serve, watch), new

    def whole(self, run: Callable[[], Any], watch: Watch, last: Site) -> None:
        """`run` calls the model on whole texts, and each call runs its own code, up to `last`."""
        self._run(run, None, watch, last)

    def _run(
        self,
        run: Callable[[], Any],
        serve: Callable[[Site, Call], Any] | None,
        watch: Watch | None,
        last: Site | None = None,
    ) -> Any:
        def handle(site: Site, call: Call) -> Any:
            def own_way() -> Any:
                if serve and site.strategy:
                    return serve(site, call)
                with visiting(site.children, handle):
                    return call.run()

            result = own_way() if watch is None else watch(site, call, own_way)
            if site is last:
                raise Finished
            return result

        roots = {self.key: self.root}
        with contextlib.suppress(Finished), tapping_every_call(), visiting(roots, handle):
            return run()

    def describe(self) -> list[tuple[str, str]]:
        """Each layer's name, indented by its depth, and how it is computed."""

        def rows(site: Site, depth: int) -> list[tuple[str, str]]:
            # A site inside the layer, such as its attention's, speaks for the layer.
            inner = (x for x in site.children.values() if x.method != LAYER_CALL and x.strategy)
            inner = (x for x in inner if x.method != ARITHMETIC or len(site.children) == 1)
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
