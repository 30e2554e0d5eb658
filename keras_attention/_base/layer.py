"""What this package's layers share as Keras layers: dtypes, seeds and weight options."""

import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

import keras
from keras import ops

from keras_attention._arguments import checks
from keras_attention._arguments.inputs import check_concrete
from keras_attention._backend.keras_private import sublayers
from keras_attention._backend.tensors import Tensor, wide_dtype
from keras_attention._base.seeds import next_seed
from keras_attention._core.dropout import Draws, Dropout

FAMILIES = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}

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

    @property
    def _score_dtype(self) -> str:
        return wide_dtype(self.compute_dtype)

    def _freeze_parts(self) -> None:
        """Keras hands `trainable=False` on to no sublayer that comes after the constructor."""
        if not self.trainable:
            for part in sublayers(self):
                part.trainable = False

    def _require_built(self, method: str, *arguments: Any) -> None:
        """The checks of a method that computes outside `__call__`."""
        check_concrete(method, *arguments)
        if not self.built:
            raise ValueError(
                f"`{method}` needs a built layer, and '{self.name}' has not been built. "
                "Call it once, or call its `build` with the inputs' shapes."
            )

    def _set_seed(self, seed: int | None, draws: bool) -> None:
        self.seed = None if seed is None else checks.integer("seed", seed, minimum=0)
        self.seed_generator: Any = keras.random.SeedGenerator(self.seed) if draws else None

    def _draw_dropout(
        self, rate: float, training: bool | None, shape: tuple[Tensor, ...]
    ) -> Dropout | None:
        if not rate or not training:
            return None
        return Dropout(rate, Draws.of(next_seed(self.seed_generator), shape))


class WeightOptions:
    """The usual initializer, regularizer and constraint arguments, for kernels and biases."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        """Picks them out of a constructor's `arguments`."""
        self._options = {
            (kind, option): family.get(arguments[f"{kind}_{option}"])
            for kind in ("kernel", "bias")
            for option, family in FAMILIES.items()
            if f"{kind}_{option}" in arguments
        }

    def get_config(self) -> dict[str, Any]:
        return {
            f"{kind}_{option}": FAMILIES[option].serialize(value)
            for (kind, option), value in self._options.items()
        }

    def of(self, kind: str) -> dict[str, Any]:
        """The options of one "kernel" or "bias"."""
        options = {option: self._options[kind, option] for option in FAMILIES}
        if isinstance(options["initializer"], keras.initializers.Initializer):
            # One instance repeats its draws, which would start queries and keys alike.
            options["initializer"] = options["initializer"].clone()
        return options

    def add(self, layer: Layer, name: str, shape: tuple[int, ...]) -> Any:
        """Adds a weight to `layer`: a bias if so named, else a kernel."""
        options = self.of("bias" if name == "bias" else "kernel")
        options["initializer"] = as_matrix(options["initializer"], shape, max(len(shape) - 1, 1))
        return layer.add_weight(shape=shape, name=name, **options)


def as_matrix(initializer: Any, shape: tuple[int, ...], input_axes: int = 1) -> Any:
    """`VarianceScaling` would take a rank-3 kernel for a convolution's, and get its fans wrong."""
    knows_its_axes = getattr(initializer, "input_axes", None) is not None
    if knows_its_axes or not isinstance(initializer, keras.initializers.VarianceScaling):
        return initializer
    matrix = (math.prod(shape[:input_axes]), math.prod(shape[input_axes:]))
    return lambda shape, dtype: ops.reshape(initializer(matrix, dtype=dtype), shape)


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
