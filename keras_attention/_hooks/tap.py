"""The tap: a listener stands in for every attention call of this thread, for one block."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

from keras_attention._hooks.patching import holding

Method = TypeVar("Method", bound=Callable[..., Any])


class Looking(int):
    """True, from a listener: asking for the weights this way must change no output."""


LOOKING = Looking(True)


class Call(NamedTuple):
    """A call that has not run yet. If asked for, the weights come last in its result."""

    layer: Any
    method: Callable[..., Any]
    arguments: dict[str, Any]  # those that were given, by name, in the signature's order

    @classmethod
    def of(cls, method: Callable[..., Any], layer: Any, args: Any, kwargs: Any) -> "Call":
        _, *arguments = inspect.signature(method).bind(layer, *args, **kwargs).arguments.items()
        return cls(layer, method, dict(arguments))

    def bind(self, **changes: Any) -> inspect.BoundArguments:
        bound = inspect.signature(self.method).bind_partial(self.layer)
        bound.arguments.update(self.arguments, **changes)  # which may hold *args and **kwargs
        return bound

    def run(self, **changes: Any) -> Any:
        bound = self.bind(**changes)
        return self.method(*bound.args, **bound.kwargs)

    def run_with_weights(self) -> tuple[Any, Any]:
        """What the caller asked for, and the weights."""
        if self.arguments.get("return_attention_scores"):
            return (full := self.run()), full[-1]
        *result, weights = self.run(return_attention_scores=LOOKING)
        return (result[0] if len(result) == 1 else tuple(result)), weights


LISTENER: ContextVar[Callable[[Call], Any] | None] = ContextVar("listener", default=None)
MUTED: ContextVar[tuple[Any, ...]] = ContextVar("muted", default=())


def tapping(listener: Callable[[Call], Any]) -> contextlib.AbstractContextManager[None]:
    """Inside, a call's result is `listener(call)`."""
    return holding(LISTENER, listener)


def untapped(layer: Any) -> contextlib.AbstractContextManager[None]:
    """For calls of `layer` that are only parts of one that the listener has seen."""
    return holding(MUTED, (*MUTED.get(), layer))


def hear(
    kind: type[Call], method: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any
) -> Any:
    listener = LISTENER.get()
    if listener is None or layer in MUTED.get():
        return method(layer, *args, **kwargs)
    with untapped(layer):
        return listener(kind.of(method, layer, args, kwargs))


def tappable(method: Method) -> Method:
    @functools.wraps(method)
    def tapped(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return hear(Call, method, layer, *args, **kwargs)

    return cast(Method, tapped)
