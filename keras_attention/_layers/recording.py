"""Lets `inspection` read the weights of calls that do not ask for them, with nothing on a layer."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias

from keras_attention._core.tensors import Shape, Tensor

Keep: TypeAlias = Callable[[Tensor], None]
Listener: TypeAlias = Callable[[Any, Callable[[], Shape]], Keep | None]

LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)


def offer(layer: Any, shape: Callable[[], Shape]) -> Keep | None:
    """Announces weights of `shape()` before they are made. Returns who wants them, if anyone."""
    listener = LISTENER.get()
    return None if listener is None else listener(layer, shape)
