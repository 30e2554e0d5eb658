"""The projection and normalization sublayers of the layers that have heads."""

import json
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.keras_private import SavedPart, set_quantization_config, sublayers
from keras_attention._backend.portable import project
from keras_attention._backend.tensors import Tensor, wide_dtype, widen
from keras_attention._base.layer import BaseLayer
from keras_attention._base.weight_options import WeightOptions, as_matrix
from keras_attention._core.heads import swap_heads_and_length

NORM_EPSILON = 1e-6
EXAMPLES: ContextVar[Tensor] = ContextVar("the batch size before a grid was folded", default=None)


class Projection(keras.layers.EinsumDense):
    """A built `EinsumDense` from (batch, length, *source) to (batch, length, *target).

    It uses one two-dimensional matrix product. That is faster than the einsum, and it works in
    XLA's loops and in the model converters.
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
        for kind in options.kinds:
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
        # Keras's type check refuses every subclass, but this one computes what its parent does.
        super().quantize(mode, type_check=False, **kwargs)

    def quantized_build(self, *args: Any, **kwargs: Any) -> None:
        super().quantized_build(*args, **kwargs)
        # This is its name in weight files. One that is loading must live on: Keras notes its id,
        # and would skip any later object that got the same.
        self.saved_quantization = self.saved_quantization or SavedQuantization(self)

    def load_own_variables(self, store: Any) -> None:
        """A block that creates its attention layer again on loading gets an unquantized one.

        How to quantize it is in a group that Keras reads next, so the weights wait for that.
        """
        if self.quantization_mode is None and len(store.keys()) > 1 + (self.bias is not None):
            saved = {name: np.asarray(store[name]) for name in store.keys()}  # noqa: SIM118
            self.saved_quantization = SavedQuantization(self, waiting=saved)
        else:
            super().load_own_variables(store)


def project_by_example(dense: Any, x: Tensor) -> Tensor:
    """Applies `dense` with the batch size from before a grid was folded into the batch.

    Keras divides an activity loss by the batch size, so the folded size would shrink the loss.
    """
    examples = EXAMPLES.get()
    if dense.activity_regularizer is None or examples is None:
        return dense(x)
    y = dense(ops.reshape(x, (examples, -1, *x.shape[2:])))
    return ops.reshape(y, (*ops.shape(x)[:2], *y.shape[2:]))


class SavedQuantization(SavedPart):
    """Keeps a projection's quantized policy and `quantization_config` in weight files, as JSON.

    The model's config cannot hold them if a block creates its attention layer again on loading.
    They are stored apart from the weights, so that Keras's layer can still load the file.
    """

    def __init__(self, projection: Projection, waiting: dict[str, Any] | None = None) -> None:
        self.projection: Any = weakref.ref(projection)  # Keras would follow a strong one, and loop
        self.waiting = waiting

    def save_own_variables(self, store: Any) -> None:
        dense = self.projection()
        for name, x in {"config": quantization_config(dense), "policy": dense.dtype_policy}.items():
            if x is not None:
                text = json.dumps(keras.saving.serialize_keras_object(x))
                store[name] = np.frombuffer(text.encode(), "uint8")

    def load_own_variables(self, store: Any) -> None:
        dense, load = self.projection(), keras.saving.deserialize_keras_object
        saved = {x: load(json.loads(np.asarray(store[x]).tobytes())) for x in store.keys()}  # noqa: SIM118
        config, weights, self.waiting = saved.get("config"), self.waiting, None
        if weights is None:
            if config is not None:
                set_quantization_config(dense, config)
            return
        kernel = weights["0"]
        if config is not None:
            dense.quantize(config=config)
        elif "policy" in saved:
            dense.dtype_policy = saved["policy"]
        else:  # an older file, or one of Keras's layer
            is_whole = kernel.shape == tuple(dense.kernel.shape)
            dense.quantize("float8" if kernel.dtype != "int8" else "int8" if is_whole else "int4")
        dense.load_own_variables(weights)


def quantization_config(dense: Any) -> Any:
    """The int8 or int4 config, or None. Older Keras has none, and GPTQ's is for calibration."""
    has_one = dense.quantization_mode in ("int8", "int4")
    return getattr(dense, "quantization_config", None) if has_one else None


def own_policy(layer: Any, part: str | None = None) -> Any:
    """The dtype policy of `layer`, or of its future sublayer `part`, taken out of any policy map.

    Older Keras cannot save a quantized layer whose policy is a map.
    """
    policy = layer.dtype_policy
    if not isinstance(policy, keras.dtype_policies.DTypePolicyMap):
        return policy
    return policy[layer.path if part is None else f"{layer.path}/{part}"]


class RMSNorm(BaseLayer):
    """RMS normalization of the last axis, in float32 or wider. Unlike Keras's, it keeps a mask."""

    def __init__(self, width: int, epsilon: float = NORM_EPSILON, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon
        self.build((width,))

    def build(self, input_shape: Any) -> None:
        self.gain = self.add_weight(shape=input_shape[-1:], initializer="ones", name="gain")

    def call(self, x: Tensor) -> Tensor:
        x = widen(x)
        x = x * ops.rsqrt(ops.mean(ops.square(x), axis=-1, keepdims=True) + self.epsilon)
        return ops.cast(x * ops.cast(self.gain, wide_dtype(self.compute_dtype)), self.compute_dtype)


def read_output_shape(output_shape: int | Sequence[int] | None) -> tuple[int, ...]:
    """Reads the `output_shape` argument as a tuple, which is empty for the default.

    Layers keep the result in a private attribute, as Keras's layer does. `summary()` would mistake
    an attribute named `output_shape` for the shape of the layer's whole output.
    """
    if output_shape is None:
        return ()
    sizes = output_shape if isinstance(output_shape, Sequence) else [output_shape]
    return tuple(checks.integer("output_shape", size) for size in sizes)


class WithProjections(BaseLayer):
    """A layer that makes projections and norms in `build`, and keeps their dtype policies right.

    A new policy of the layer reaches them, and those that `quantize` gave them are saved.
    """

    _options: WeightOptions

    def _projection(
        self, name: str, source: Any, target: Any, kind: Any = Projection, **options: Any
    ) -> Any:
        use_bias, policy = getattr(self, "use_bias", False), own_policy(self, name)
        return kind(source, target, use_bias, self._options, name=name, dtype=policy, **options)

    def _rms_norm(self, name: str, width: int, epsilon: float = NORM_EPSILON) -> RMSNorm:
        return RMSNorm(width, epsilon, name=name, dtype=own_policy(self, name))

    def _to_heads(self, dense: Any, x: Tensor) -> Tensor:
        """Projects to (batch, heads, length, width). It casts, as `dense` may use another dtype."""
        return swap_heads_and_length(ops.cast(project_by_example(dense, x), self.compute_dtype))

    def _projections(self) -> dict[str, Any]:
        """By the names that they have in a saved config."""
        return {part.name: part for part in sublayers(self) if isinstance(part, Projection)}

    @keras.layers.Layer.dtype_policy.setter
    def dtype_policy(self, policy: Any) -> None:
        keras.layers.Layer.dtype_policy.fset(self, policy)
        for part in sublayers(self):
            if isinstance(part, Projection | RMSNorm) and part.quantization_mode is None:
                part.dtype_policy = policy

    def get_build_config(self) -> Any:
        config, changed = super().get_build_config(), {}
        for role, dense in self._projections().items():
            if dense.dtype_policy != own_policy(self, dense.name):
                changed[role] = keras.dtype_policies.serialize(dense.dtype_policy)
        return {**config, "policies": changed} if changed else config

    def build_from_config(self, config: Any) -> None:
        super().build_from_config(config)
        for role, policy in config.get("policies", {}).items():
            self._projections()[role].dtype_policy = policy
