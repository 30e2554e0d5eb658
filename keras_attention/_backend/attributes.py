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
    lists = [
        (x, [*x]) for _, attributes in before for x in attributes.values() if isinstance(x, list)
    ]
    dicts = [
        (x, {**x}) for _, attributes in before for x in attributes.values() if isinstance(x, dict)
    ]
    try:
        yield
    finally:
        for layer, old in before:
            for name, value in list(vars(layer).items()):
                if value is not old.get(name) and holds_a_tensor(value):
                    setattr(layer, name, old[name]) if name in old else delattr(layer, name)
        for members, old_members in lists:
            if differ(members, old_members) and holds_a_tensor([*members]):
                members[:] = old_members
        for entries, old_entries in dicts:
            if differ(entries.values(), old_entries.values()) and holds_a_tensor(
                [*entries.values()]
            ):
                entries.clear()
                entries.update(old_entries)


def differ(new: Any, old: Any) -> bool:
    return [*map(id, new)] != [*map(id, old)]


def holds_a_tensor(nest: Any) -> bool:
    # A variable is a tensor to `is_tensor` too, and only it can be assigned.
    return any(ops.is_tensor(x) and not hasattr(x, "assign") for x in tree.flatten(nest))
