"""Saves the constructor's arguments of a subclass that has no `get_config`.

Keras does that for its own subclasses, but not below a class that defines `get_config`.
"""

import inspect
from typing import Any

import numpy as np
from keras import tree


class SavesOwnArguments:
    # A value that a config cannot hold is kept as `NotImplemented`. Were it a layer, Keras would
    # save its weights under this attribute's name.
    _constructor_arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        new = super().__new__
        self = new(cls) if new is object.__new__ else new(cls, *args, **kwargs)
        named = named_parameters(cls)
        given = {x.name: x.default for x in named} | kwargs
        given |= {x.name: value for x, value in zip(named, args, strict=False)}
        vars(self)["_constructor_arguments"] = {name: plain(x) for name, x in given.items()}
        return self

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if is_ours(cls) or "__init__" not in vars(cls) or "get_config" in vars(cls):
            return
        kind: Any = cls

        def get_config(self: Any) -> dict[str, Any]:
            config: dict[str, Any] = super(kind, self).get_config()  # type: ignore[misc]
            is_overridden = type(self).get_config is not get_config  # and may add the rest
            for name in {x.name for x in named_parameters(cls)} & {*self._constructor_arguments}:
                value = self._constructor_arguments[name]
                if value is not NotImplemented:
                    config[name] = value
                elif name not in config and not is_overridden:
                    raise ValueError(
                        f"{cls.__name__} cannot be saved, because its argument `{name}` is not a "
                        "number, a string or a list of them. Give the class a `get_config` and a "
                        "`from_config` that convert it."
                    )
            return config

        kind.get_config = get_config


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("keras_attention.")


def named_parameters(kind: Any) -> list[inspect.Parameter]:
    _, *parameters = inspect.signature(kind.__init__).parameters.values()
    return [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]


def plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    is_plain = all(isinstance(x, str | int | float | None) for x in tree.flatten(value))
    return value if is_plain else NotImplemented
