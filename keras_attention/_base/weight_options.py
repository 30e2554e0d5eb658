"""The initializer, regularizer and constraint arguments of a layer."""

import math
from typing import Any

import keras
from keras import ops

FAMILIES = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


class WeightOptions:
    def __init__(self, **kinds: tuple[Any, Any, Any]) -> None:
        """`kernel`, and `bias` if there is one, are each (initializer, regularizer, constraint)."""
        self.kinds = tuple(kinds)
        self.by_name = {
            f"{kind}_{option}": family.get(value)
            for kind, values in kinds.items()
            for (option, family), value in zip(FAMILIES.items(), values, strict=True)
        }

    def of(self, kind: str) -> dict[str, Any]:
        """The initializer, regularizer and constraint for one "kernel" or one "bias"."""
        options = {option: self.by_name[f"{kind}_{option}"] for option in FAMILIES}
        if isinstance(options["initializer"], keras.initializers.Initializer):
            # A reused initializer repeats its draws, so query and key kernels would start equal.
            options["initializer"] = options["initializer"].clone()
        return options

    def add(self, layer: Any, name: str, shape: tuple[int, ...]) -> Any:
        """Adds a weight to `layer`. It gets the bias options if named "bias", else the kernel's."""
        options = self.of("bias" if name == "bias" else "kernel")
        options["initializer"] = as_matrix(options["initializer"], shape, max(len(shape) - 1, 1))
        return layer.add_weight(shape=shape, name=name, **options)


def as_matrix(initializer: Any, shape: tuple[int, ...], input_axes: int = 1) -> Any:
    """Initializes a kernel as a matrix, as `VarianceScaling` takes rank 3 for a convolution."""
    knows_its_axes = getattr(initializer, "input_axes", None) is not None
    if knows_its_axes or not isinstance(initializer, keras.initializers.VarianceScaling):
        return initializer
    matrix = (math.prod(shape[:input_axes]), math.prod(shape[input_axes:]))
    return lambda shape, dtype: ops.reshape(initializer(matrix, dtype=dtype), shape)
