"""The tap: for one block of one thread, a listener stands in for the calls that it names.

This package's methods are marked `tappable`. Keras's are patched, and only while someone listens.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

from keras_attention._hooks.patching import PatchTarget, functions_as_python, holding, intercepting

Tapped = TypeVar("Tapped", bound=Callable[..., Any])


class AskedByListener(int):
    """True, for `return_attention_scores`. Asking for the weights this way changes no output."""


ASKED_BY_LISTENER = AskedByListener(True)


class Call(NamedTuple):
    """A call that has not run yet."""

    layer: Any
    method: Callable[..., Any]
    arguments: dict[str, Any]  # those that were given, by name, in the signature's order

    @property
    def name(self) -> str:
        return self.method.__name__

    def bind(self, **changes: Any) -> inspect.BoundArguments:
        bound = inspect.signature(self.method).bind_partial(self.layer)
        bound.arguments.update(self.arguments, **changes)  # which may hold *args and **kwargs
        return bound

    def run(self, **changes: Any) -> Any:
        bound = self.bind(**changes)
        return self.method(*bound.args, **bound.kwargs)


class Listener(NamedTuple):
    """While it runs, nothing is heard, unless it calls `listening` again for the inner calls."""

    hears: Callable[[Any, str], bool]  # given a layer and the name of its method
    stand_in: Callable[[Call], Any]


LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)


def listening(listener: Listener | None) -> contextlib.AbstractContextManager[None]:
    return holding(LISTENER, listener)


@contextlib.contextmanager
def tapping(methods: Iterable[PatchTarget]) -> Iterator[None]:
    """Inside, these methods of other packages are tappable too, and `tf.function`s are Python."""
    with contextlib.ExitStack() as stack:
        for owner, name in methods:
            stack.enter_context(intercepting(owner, name, hear))
        stack.enter_context(functions_as_python())
        yield


def hear(method: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    listener = LISTENER.get()
    if listener is None or not listener.hears(layer, method.__name__):
        return method(layer, *args, **kwargs)
    _, *arguments = inspect.signature(method).bind(layer, *args, **kwargs).arguments.items()
    with listening(None):
        return listener.stand_in(Call(layer, method, dict(arguments)))


def tappable(method: Tapped) -> Tapped:
    @functools.wraps(method)
    def tapped(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return hear(method, layer, *args, **kwargs)

    return cast(Tapped, tapped)
