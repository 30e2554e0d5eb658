"""Takes back the tensors that layers keep of a call, such as `self.last_scores = scores`.

One from a trial is of no use, and one from a graph makes the model fail when it is saved or read.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from keras import ops, tree

from keras_attention._backend.keras_private import all_layers


@contextlib.contextmanager
def left_as_found(model: Any) -> Iterator[None]:
    before = [(layer, dict(vars(layer))) for layer in all_layers(model)]
    # Each list or dict in an attribute, with a copy of it.
    containers: list[tuple[Any, Any]] = [
        (x, {**x} if isinstance(x, dict) else [*x])
        for _, attributes in before
        for x in attributes.values()
        if isinstance(x, list | dict)
    ]
    try:
        yield
    finally:
        for layer, old in before:
            for name, value in list(vars(layer).items()):
                if value is not old.get(name) and holds_a_tensor(value):
                    setattr(layer, name, old[name]) if name in old else delattr(layer, name)
        for x, copy in containers:
            if [*map(id, members(x))] != [*map(id, members(copy))] and holds_a_tensor(members(x)):
                x.clear()
                (x.update if isinstance(x, dict) else x.extend)(copy)


def members(container: Any) -> list[Any]:
    return [*(container.values() if isinstance(container, dict) else container)]


def holds_a_tensor(nest: Any) -> bool:
    # A variable is a tensor to `is_tensor` too, and only it can be assigned.
    return any(ops.is_tensor(x) and not hasattr(x, "assign") for x in tree.flatten(nest))
