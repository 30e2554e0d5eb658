"""The Keras base class of this package's layers, and checks of layers and models."""

import inspect
from collections.abc import Callable, Container
from typing import Any, TypeVar

import keras

from keras_attention._arguments import checks
from keras_attention._arguments.inputs import check_concrete
from keras_attention._backend.keras_private import TracksListedParts, serialize_part, sublayers
from keras_attention._backend.tensors import Shape, Tensor, wide_dtype
from keras_attention._base.own_arguments import SavesOwnArguments, is_ours, named_parameters
from keras_attention._base.weight_options import WeightOptions

LayerType = TypeVar("LayerType", bound=type)

register: Callable[[LayerType], LayerType] = keras.saving.register_keras_serializable(
    package="keras_attention"
)


class BaseLayer(SavesOwnArguments, TracksListedParts, keras.layers.Layer):
    """A layer with Keras's autocasting turned off, which casts its own inputs and weights.

    Keras would cast every floating-point argument to the compute dtype, which ruins a bias in
    float16. It would also cast weights inside `__call__`, but not in methods such as `step`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_masking = True

    def add_weight(self, *args: Any, **kwargs: Any) -> Any:
        return super().add_weight(*args, **{"autocast": False, **kwargs})

    def get_config(self) -> dict[str, Any]:
        # An argument of this package's constructors is saved from the attribute of the same name.
        options = getattr(self, "_options", None)
        held = options.by_name if isinstance(options, WeightOptions) else {}
        config: dict[str, Any] = super().get_config()
        for kind in filter(is_ours, reversed(type(self).__mro__)):
            for name in (x.name for x in named_parameters(kind)):
                if name in held or hasattr(self, name):
                    config[name] = serialized(held[name] if name in held else getattr(self, name))
        return config


def serialized(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return (tuple if isinstance(x, tuple) else list)(map(serialized, x))
    if isinstance(x, keras.Layer):
        return serialize_part(x)
    return keras.saving.serialize_keras_object(x)


def attributes_of(layer: Any, *names: str) -> dict[str, Any]:
    """For a config, whose keys are named as the attributes that hold them."""
    return {name: getattr(layer, name) for name in names}


def freeze_parts(layer: Any, but: Container[Any] = ()) -> None:
    """Freezes a frozen layer's sublayers. Keras misses those that are added after `__init__`."""
    if not layer.trainable:
        for part in sublayers(layer):
            if part not in but:
                part.trainable = False


def require_built(layer: Any, method: str, *arguments: Any) -> None:
    """Checks that `layer` is built and no argument is symbolic, for a method other than `call`."""
    check_concrete(method, *arguments)
    if not layer.built:
        raise ValueError(
            f"`{method}` needs a built layer, and '{layer.name}' has not been built. "
            "Call it once, or call its `build` with the inputs' shapes."
        )


def weights_spec(attention: Any, *shapes: Shape) -> Tensor:
    """The symbolic attention weights of a layer, for inputs of these shapes."""
    shape = attention.compute_weights_shape(*shapes)
    return keras.KerasTensor(shape, wide_dtype(attention.compute_dtype))


def check_model(model: Any) -> None:
    if not isinstance(model, keras.layers.Layer) or isinstance(model, keras.layers.TFSMLayer):
        rule = "be a Keras model. A SavedModel has no layers left: load the `.keras` file"
        checks.refuse("model", rule, type(model))
    if not model.built:
        checks.refuse("model", "be built: train it, load it or call it once", model)


def is_declared(model: Any) -> bool:
    """Whether it knows its inputs, as a functional model does and a subclassed one does not."""
    return bool(getattr(model, "inputs", None))


def required_arguments(model: Any) -> list[str]:
    """The names of the required arguments of `model.call`, except `training` and `mask`."""
    named = inspect.signature(model.call).parameters.values()
    required = (x.name for x in named if x.kind == x.POSITIONAL_OR_KEYWORD and x.default is x.empty)
    return [name for name in required if name not in ("training", "mask")]


def names_arguments(layer: Any, example: Any) -> bool:
    """Whether a dict holds the arguments of `call`, and is not itself the first of them."""
    built_for = (layer.get_build_config() or {}).get("input_shape")
    if not isinstance(example, dict) or isinstance(built_for, dict):
        return False
    parameters = inspect.signature(layer.call).parameters
    return {*required_arguments(layer)} <= example.keys() <= {*parameters}
