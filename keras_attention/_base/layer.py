"""What this package's layers share as Keras layers, and checks of layers and models."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from keras_attention._arguments import checks
from keras_attention._arguments.inputs import check_concrete
from keras_attention._backend.keras_private import sublayers

LayerType = TypeVar("LayerType", bound=type)

register: Callable[[LayerType], LayerType] = keras.saving.register_keras_serializable(
    package="keras_attention"
)


class Layer(keras.layers.Layer):
    """A layer that casts for itself.

    Keras would cast every floating-point argument to the compute dtype, which ruins a bias in
    float16, and would cast weights inside `__call__` but not in the step-by-step methods.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_masking = True

    def add_weight(self, *args: Any, **kwargs: Any) -> Any:
        return super().add_weight(*args, **{"autocast": False, **kwargs})


def freeze_parts(layer: Any) -> None:
    """Keras hands `trainable=False` on to no sublayer that comes after the constructor."""
    if not layer.trainable:
        for part in sublayers(layer):
            part.trainable = False


def require_built(layer: Any, method: str, *arguments: Any) -> None:
    """The checks of a method that computes outside `__call__`."""
    check_concrete(method, *arguments)
    if not layer.built:
        raise ValueError(
            f"`{method}` needs a built layer, and '{layer.name}' has not been built. "
            "Call it once, or call its `build` with the inputs' shapes."
        )


def check_model(model: Any) -> None:
    if not isinstance(model, keras.layers.Layer) or isinstance(model, keras.layers.TFSMLayer):
        rule = "be a Keras model. A SavedModel has no layers left: load the `.keras` file"
        checks.refuse("model", rule, type(model))
    if not model.built:
        checks.refuse("model", "be built: train it, load it or call it once", model)


def required_arguments(model: Any) -> list[str]:
    """The inputs of its `call`."""
    named = inspect.signature(model.call).parameters.values()
    required = (x.name for x in named if x.kind == x.POSITIONAL_OR_KEYWORD and x.default is x.empty)
    return [name for name in required if name not in ("training", "mask")]
