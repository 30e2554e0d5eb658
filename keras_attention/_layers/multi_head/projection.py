"""The sublayers of `MultiHeadAttention`."""

import json
import weakref
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention._backend.keras_private import SavedPart, set_quantization_config
from keras_attention._backend.portable import project
from keras_attention._backend.tensors import Tensor, wide_dtype, widen
from keras_attention._base.layer import Layer
from keras_attention._base.weight_options import WeightOptions, as_matrix

EXAMPLES: ContextVar[Tensor] = ContextVar("the batch size before a grid was folded", default=None)


class Projection(keras.layers.EinsumDense):
    """Keras's layer from (batch, length, *source) to (batch, length, *target), built.

    It computes by one two-dimensional product, which is quicker than the einsum, and which XLA's
    loops and the converters can take.
    """

    def __init__(
        self,
        source: tuple[int, ...],
        target: tuple[int, ...],
        use_bias: bool,
        options: WeightOptions,
        **kwargs: Any,
    ) -> None:
        letters = "cdefghijklmnopqrstuvwxyz"
        given, made = letters[: len(source)], letters[len(source) :][: len(target)]
        for kind in ("kernel", "bias"):
            kwargs |= {f"{kind}_{name}": option for name, option in options.of(kind).items()}
        equation = f"ab{given},{given}{made}->ab{made}"
        super().__init__(equation, (None, *target), bias_axes=made if use_bias else None, **kwargs)
        self.supports_masking = True
        self._source_axes = len(source)
        self.saved_quantization: SavedQuantization | None = None
        self.build((None, None, *source))

    def add_weight(self, *, name: str, shape: Any, initializer: Any, **kwargs: Any) -> Any:
        if name in ("kernel", "bias"):
            axes = self._source_axes if name == "kernel" else 1
            initializer = as_matrix(initializer, tuple(shape), axes)
        return super().add_weight(name=name, shape=shape, initializer=initializer, **kwargs)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return self.activation(project(inputs, self.kernel, self.bias, self._source_axes))

    def quantize(self, mode: Any = None, type_check: bool = True, **kwargs: Any) -> None:
        # The check is against subclasses that compute something else.
        super().quantize(mode, type_check=False, **kwargs)

    def quantized_build(self, *args: Any, **kwargs: Any) -> None:
        super().quantized_build(*args, **kwargs)
        self.saved_quantization = SavedQuantization(self)  # its name in weight files

    def load_own_variables(self, store: Any) -> None:
        """A block that makes its attention anew when it is loaded does not know of `quantize`."""
        if self.quantization_mode is None and "0" in store.keys():  # noqa: SIM118 (not a dict)
            saved = store["0"]
            if saved.dtype == "int8" and saved.shape == tuple(self.kernel.shape):
                self.quantize("int8")
        super().load_own_variables(store)


def project_by_example(dense: Any, x: Tensor) -> Tensor:
    """Keras divides an activity loss by the batch size, which folding has multiplied."""
    examples = EXAMPLES.get()
    if dense.activity_regularizer is None or examples is None:
        return dense(x)
    y = dense(ops.reshape(x, (examples, -1, *x.shape[2:])))
    return ops.reshape(y, (*ops.shape(x)[:2], *y.shape[2:]))


class SavedQuantization(SavedPart):
    """Keeps a projection's `quantization_config` in weight files, as JSON.

    A model's config has no place for it where a block makes its attention anew when it is loaded.
    It stands beside the projection's weights and not among them, so Keras's layer loads the file.
    """

    def __init__(self, projection: Projection) -> None:
        self.projection = weakref.ref(projection)  # Keras would follow a strong one, and loop

    def as_json(self) -> bytes:
        config = quantization_config(self.projection())
        return json.dumps(keras.saving.serialize_keras_object(config)).encode()

    def save_own_variables(self, store: Any) -> None:
        if quantization_config(self.projection()) is not None:
            store["config"] = np.frombuffer(self.as_json(), "uint8")

    def load_own_variables(self, store: Any) -> None:
        if "config" not in store.keys():  # noqa: SIM118 (not a dict)
            return
        if (saved := np.asarray(store["config"]).tobytes()) != self.as_json():
            config = keras.saving.deserialize_keras_object(json.loads(saved))
            set_quantization_config(self.projection(), config)


def quantization_config(dense: Any) -> Any:
    """Of int8 or int4, if it has one. Older Keras has none, and GPTQ's only serves calibration."""
    has_one = dense.quantization_mode in ("int8", "int4")
    return getattr(dense, "quantization_config", None) if has_one else None


def own_policy(layer: Any, part: str | None = None) -> Any:
    """Of a layer, or of a `part` to come. Older Keras cannot save a quantized one with a map."""
    policy = layer.dtype_policy
    if not isinstance(policy, keras.dtype_policies.DTypePolicyMap):
        return policy
    return policy[layer.path if part is None else f"{layer.path}/{part}"]


class HeadNorm(Layer):
    """RMS normalization of each head's vectors, with one gain that the heads share."""

    EPSILON = 1e-6

    def build(self, input_shape: Any) -> None:
        self.gain = self.add_weight(shape=input_shape[-1:], initializer="ones", name="gain")

    def call(self, x: Tensor) -> Tensor:
        x = widen(x)
        x = x * ops.rsqrt(ops.mean(ops.square(x), axis=-1, keepdims=True) + self.EPSILON)
        return ops.cast(x * ops.cast(self.gain, wide_dtype(self.compute_dtype)), self.compute_dtype)
