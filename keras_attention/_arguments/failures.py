"""Checks of a tensor's values. Compiled code cannot raise, so there a failure gives NaN."""

import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from keras import ops, tree

from keras_attention._backend.keras_private import get_keras_mask, set_keras_mask
from keras_attention._backend.modes import is_abstract, is_ragged, require
from keras_attention._backend.portable import select
from keras_attention._backend.tensors import Tensor, constant, is_floating
from keras_attention._core.masks import all_of

Function = TypeVar("Function", bound=Callable[..., Any])

CONDITIONS: ContextVar[list[Tensor] | None] = ContextVar("conditions", default=None)


def expect(condition: Tensor, message: str, then: Tensor) -> Tensor:
    """Returns `then`. Unless `condition` holds, it raises, or `nan_on_failure` gives NaN."""
    conditions = CONDITIONS.get()
    if conditions is not None and is_abstract(condition):  # XLA may yet compile any graph
        conditions.append(condition)
    return require(condition, message, then)


def nan_on_failure(function: Function) -> Function:
    """Fills the function's results with NaN if an `expect` inside it fails and cannot raise."""

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        conditions: list[Tensor] = []
        token = CONDITIONS.set(conditions)
        try:
            result = function(*args, **kwargs)
        finally:
            CONDITIONS.reset(token)
        if not conditions:
            return result
        return tree.map_structure(functools.partial(nan_unless, all_of(*conditions)), result)

    return cast(Function, checked)


def nan_unless(is_sound: Tensor, x: Tensor) -> Tensor:
    """`is_sound` is a scalar, or has an entry for each row. Integers stay as they are."""
    if x is None or not is_floating(x) or is_ragged(x):  # XLA takes nothing ragged
        return x
    if len(is_sound.shape):
        is_sound = ops.reshape(is_sound, (-1, *(1 for _ in x.shape[1:])))
    checked = select(is_sound, x, constant(math.nan, x))
    set_keras_mask(checked, get_keras_mask(x))
    return checked
