"""A SavedModel's signature that TensorFlow Serving can call in REST's row format.

That format gives every input a batch axis, and has no floats of 16 bits.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras import ops

from keras_attention._backend.files import traced
from keras_attention._backend.modes import require, tf
from keras_attention._backend.tensors import Tensor, dtype_of, is_floating, wide_dtype, widen

Named = dict[str, Tensor]


class Setting(NamedTuple):
    """A number for the whole call. It may be a scalar, or be repeated for each row."""

    name: str
    dtype: str
    default: Any = None

    def read(self, given: Tensor) -> Tensor:
        given = ops.reshape(given, (-1,))
        message = f"`{self.name}` must be the same for every row of a call."
        return require(ops.all(ops.equal(given, given[0])), message, given[0])


def signature_of(
    function: Callable[[Named], Named], specs: list[Any], settings: Sequence[Setting] = ()
) -> Any:
    """`function`, traced for inputs like these `KerasTensor`s, and then for the settings."""

    def serve(*given: Tensor) -> Named:
        pairs = zip(specs, given, strict=False)
        named = {x.name: y if x.dtype == dtype_of(y) else ops.cast(y, x.dtype) for x, y in pairs}
        named |= {x.name: x.read(y) for x, y in zip(settings, given[len(specs) :], strict=True)}
        return {name: widen(x) if is_floating(x) else x for name, x in function(named).items()}

    inputs = [
        tf.TensorSpec(x.shape, wide_dtype(x.dtype) if is_floating(x) else x.dtype, x.name)
        for x in specs
    ]
    inputs += [tf.TensorSpec(None, x.dtype, x.name) for x in settings]
    none, kind = inspect.Parameter.empty, inspect.Parameter.POSITIONAL_OR_KEYWORD
    defaults = [none] * len(specs)
    defaults += [none if x.default is None else tf.constant(x.default, x.dtype) for x in settings]
    names = [*(f"input_{i}" for i in range(len(specs))), *(x.name for x in settings)]
    parameters = [
        inspect.Parameter(x, kind, default=y) for x, y in zip(names, defaults, strict=True)
    ]
    serve.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return traced(serve, inputs)
