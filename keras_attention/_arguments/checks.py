"""Checks of plain arguments. Every error names the argument, the rule and the value received."""

import math
from numbers import Integral, Real
from typing import Any, NoReturn, TypeGuard

from keras import ops

from keras_attention._backend.tensors import dtype_of


def refuse(name: str, rule: str, received: Any) -> NoReturn:
    raise ValueError(f"`{name}` must {rule}. Received: {name}={received!r}")


def refuse_shape(name: str, rule: str, shape: Any) -> NoReturn:
    raise ValueError(f"`{name}` must {rule}. Received: {name}.shape={tuple(shape)}")


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def integer(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        refuse(name, f"be an integer of at least {minimum}", value)
    return int(value)


def integer_or_tensor(name: str, value: Any, minimum: int = 1) -> Any:
    """For sizes and ids that a graph may know only at run time."""
    if ops.is_tensor(value) and "int" in dtype_of(value) and len(value.shape) == 0:
        return ops.cast(value, "int32")
    return integer(name, value, minimum)


def optional_integer(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value)


def positive(name: str, value: Any, alternative: str = "") -> float:
    if not is_number(value) or value <= 0:
        refuse(name, f"be a positive number{alternative}", value)
    return float(value)


def not_negative(name: str, value: Any) -> float:
    if not is_number(value) or value < 0:
        refuse(name, "be a number of at least 0", value)
    return float(value)


def optional_positive(name: str, value: Any) -> float | None:
    return None if value is None else positive(name, value, " or None")


def rate(name: str, value: Any) -> float:
    if not is_number(value) or not 0 <= value < 1:
        refuse(name, "be a number from 0 up to, but not including, 1", value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        refuse(name, "be True or False", value)
    return bool(value)


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        refuse(name, f"be one of {choices}", value)
    return value


def scale(value: Any, *words: str) -> Any:
    """The `scale` argument, which means the same on every layer. Some also take these `words`."""
    if isinstance(value, bool) or (isinstance(value, str) and value in words):
        return value
    return positive("scale", value, "".join(f", {x!r}" for x in words) + ", True or False")
