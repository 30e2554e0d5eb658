"""Changes a setting, or a method of another package, for one thread and for one block."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from keras_attention._backend.modes import on_tensorflow, tf

PatchTarget = tuple[Any, str]  # a class or a module, and a name in it

STAND_INS: ContextVar[Mapping[PatchTarget, Any]] = ContextVar(
    "stand-ins", default=MappingProxyType({})
)
USERS: Counter[PatchTarget] = Counter()
LOCK = threading.Lock()


@contextlib.contextmanager
def holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def intercepting(owner: Any, name: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Turns a call of `owner`'s method into `stand_in(method, self, *args, **kwargs)`.

    Other threads' calls pass through, and the last block to end puts the method back.
    """
    key = owner, name
    if name not in vars(owner):
        raise missing(owner, name)
    with LOCK:
        if not USERS[key]:
            setattr(owner, name, dispatcher(key, vars(owner)[name]))
        USERS[key] += 1
    try:
        with holding(STAND_INS, {**STAND_INS.get(), key: stand_in}):
            yield
    finally:
        with LOCK:
            USERS[key] -= 1
            if not USERS[key]:
                setattr(owner, name, vars(owner)[name].__wrapped__)


def missing(owner: Any, name: str) -> RuntimeError:
    return RuntimeError(
        f"keras_attention needs `{owner.__name__}.{name}`, which the installed version of Keras or "
        "of its backend does not have. Upgrade keras_attention, or install an older version."
    )


def dispatcher(key: PatchTarget, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def either(*args: Any, **kwargs: Any) -> Any:
        stand_in = STAND_INS.get().get(key)
        return stand_in(method, *args, **kwargs) if stand_in else method(*args, **kwargs)

    return either


def functions_as_python() -> contextlib.AbstractContextManager[None]:
    """As `tf.config.run_functions_eagerly` would have it, were that not for all threads."""

    def run(call: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # TensorFlow's own functions, as in `vectorized_map`, can count on being traced.
        if str(getattr(function.python_function, "__module__", "")).startswith("tensorflow."):
            return call(function, *args, **kwargs)
        return function.python_function(*args, **kwargs)

    if not on_tensorflow():
        return contextlib.nullcontext()
    return intercepting(type(tf.function(len)), "__call__", run)
