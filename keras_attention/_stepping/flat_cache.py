"""A derived step's cache as users hold it: one dict of named, batch-first tensors."""

import re
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

from keras import ops, tree

from keras_attention._backend.nests import map_tensors
from keras_attention._backend.tensors import Tensor
from keras_attention._stepping.step import Cache, DerivedStep


class CacheLayout(NamedTuple):
    derived: DerivedStep
    names: Cache  # with a name in the place of each tensor

    @classmethod
    def of(cls, derived: DerivedStep, cache: Cache, plan_number: int) -> "CacheLayout":
        """Names each tensor `cache_NAME_N`, by its layer or input. Exports freeze these names.

        Checking a longer cache may change how a layer is stepped, while a user still holds an older
        cache. To tell the two apart, a later plan's names start with `cache1_`, `cache2_`, ...
        """
        layers = {site.number: site.layer for site in derived.plan.served}
        counts: Counter[str] = Counter()

        def name(owner: Any, _: Tensor = None) -> str:
            stem = re.sub(r"[^a-z0-9]+", "_", owner.name.lower())
            counts[stem] += 1
            return f"cache{plan_number or ''}_{stem}_{counts[stem] - 1}"

        def named(parts: dict[int, Any]) -> dict[int, Any]:
            return {n: map_tensors(partial(name, layers[n]), x) for n, x in parts.items()}

        states = named(cache.states)
        rows = [name(x) for x in derived.model.other_specs], named(cache.rows[1])
        return cls(derived, Cache("cache_position", states, rows, named(cache.shared)))

    def flattened(self, cache: Cache) -> dict[str, Tensor]:
        batch = ops.shape(cache.position)[0]
        shared = map_tensors(lambda x: ops.broadcast_to(x, (batch, *ops.shape(x))), cache.shared)
        tensors = tree.flatten(cache._replace(shared=shared))
        return {name: x for name, x in zip(tree.flatten(self.names), tensors, strict=True) if name}

    def nested(self, flat: dict[str, Tensor]) -> Cache:
        cache: Cache = map_tensors(lambda name: ops.convert_to_tensor(flat[name]), self.names)
        return cache._replace(shared=map_tensors(lambda x: x[0], cache.shared))
