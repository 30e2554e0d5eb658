"""The keyword arguments that `call`, `attend` and `step` share, and how a signature is shared."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from keras_attention._backend.tensors import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class QueryOptions(NamedTuple):
    """All that a call says about its queries. `AttentionBase.call` describes each."""

    query_mask: Tensor | None = None
    attention_mask: Tensor | None = None
    attention_bias: Tensor | None = None
    query_offset: Tensor | None = None
    segment_ids: Any = None
    use_causal_mask: bool = False
    return_attention_scores: bool = False
    training: bool | None = None
    positions: Tensor | None = None

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> "QueryOptions":
        return cls(**{name: arguments[name] for name in cls._fields if name in arguments})


@functools.cache
def parameter_names(method: Callable[..., Any]) -> list[str]:
    """Of a class's method, in their order. The name of any `*args` stands for the first of them."""
    _, *parameters = inspect.signature(method).parameters.values()
    return [x.name for x in parameters if x.kind != x.VAR_KEYWORD]


def by_name(method: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call of a class's method, as keywords. Any others get numbers."""
    names = itertools.chain(parameter_names(method), map(str, itertools.count()))
    return dict(zip(names, args, strict=False), **kwargs)


def with_changes(method: Any, args: Any, kwargs: Any, changes: dict[str, Any]) -> tuple[Any, Any]:
    """`args` and `kwargs`, with other values for some names. Each argument keeps its place."""
    changed = by_name(method, args, kwargs) | changes
    return tuple(changed.pop(name) for name in [*changed][: len(args)]), changed


def with_signature_of(original: Callable[..., Any]) -> Callable[[Function], Function]:
    """For an override that passes its arguments on. Keras fills in masks by their names."""

    def decorate(override: Function) -> Function:
        vars(override)["__signature__"] = inspect.signature(original)
        return override

    return decorate
