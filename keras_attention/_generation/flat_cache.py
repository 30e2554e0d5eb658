"""A derived step's cache as users hold it: one dict of named, batch-first tensors."""

import re
from typing import Any, NamedTuple

from keras import ops, tree

from keras_attention._backend.tensors import Tensor
from keras_attention._generation.step.derived import Cache, DerivedStep
from keras_attention._search.common import map_tensors


class CacheLayout(NamedTuple):
    derived: DerivedStep
    names: Cache  # with a name in the place of each tensor

    @classmethod
    def of(cls, derived: DerivedStep, cache: Cache) -> "CacheLayout":
        sites, others = {x.number: x for x in derived.plan.served}, derived.model.other_specs

        def named(parts: dict[int, Any], kind: str) -> dict[int, Any]:
            def of_site(n: int) -> Any:
                # The strategy's name tells this plan's caches from those of an earlier one.
                stem = f"{sites[n].layer.name}_{n}_{type(sites[n].strategy).__name__}_{kind}"
                names = (identifier(f"{stem}_{i}") for i in range(len(tree.flatten(parts[n]))))
                return map_tensors(lambda _: next(names), parts[n])

            return {n: of_site(n) for n in parts}

        rows = [identifier(f"given_{x.name}") for x in others], named(cache.rows[1], "rows")
        names = Cache(
            "cache_position", named(cache.states, "state"), rows, named(cache.shared, "shared")
        )
        return cls(derived, names)

    def flattened(self, cache: Cache) -> dict[str, Tensor]:
        batch = ops.shape(cache.position)[0]
        shared = map_tensors(lambda x: ops.broadcast_to(x, (batch, *ops.shape(x))), cache.shared)
        tensors = tree.flatten(cache._replace(shared=shared))
        return {name: x for name, x in zip(tree.flatten(self.names), tensors, strict=True) if name}

    def nested(self, flat: dict[str, Tensor]) -> Cache:
        cache: Cache = map_tensors(lambda name: ops.convert_to_tensor(flat[name]), self.names)
        return cache._replace(shared=map_tensors(lambda x: x[0], cache.shared))


def identifier(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", f"cache_{text}".lower())
