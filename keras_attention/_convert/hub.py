"""keras-hub's attention layers on our kernels. Only the method that scores and mixes is replaced.

The projections, the rotary positions and the cache stay keras-hub's, and so LoRA, quantization,
`generate` and weight files work as they did.
"""

import functools
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.layers import MultiHeadAttention

from keras_attention._arguments.inputs import for_each_example
from keras_attention._backend import keras_hub_private as hub
from keras_attention._backend.devices import on_accelerator
from keras_attention._backend.keras_private import unfused, with_attributes
from keras_attention._backend.tensors import Tensor, dtype_of, dynamic_shape, to_floats
from keras_attention._hooks.tap import tappable
from keras_attention._layers.functions import IMPLEMENTATION, dot_product_attention

FLASH_ATTENTION = {name: flag for flag, name in IMPLEMENTATION.items()}
# The probe's mask: a text that is padded on the left, so that its first query reads nothing, and
# one that is padded on the right.
PROBE_MASK = np.tri(5, dtype="int32") * np.array([[[0, 1, 1, 1, 1]], [[1, 1, 1, 1, 0]]], "int32")
PROBE_WINDOW = 3  # a real window is too long for a short probe to see


class OnOurKernels:
    """A mixin that comes before keras-hub's class among the bases of a converted layer."""

    implementation: str
    # A query that may read nothing gets zeros or the mean of the values. Which one keras-hub gives
    # depends on the backend, on Keras's version and on dropout, so the probe finds out.
    averages_empty_rows: bool

    def score_and_mix(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        training: bool | None = None,
        cache_update_index: Tensor | None = None,
    ) -> Tensor:
        """`query`, `key`, `value` and the result are all (batch, length, heads, width)."""
        key, value = (for_each_example(x, dynamic_shape(query)[0]) for x in (key, value))
        mask = None
        if attention_mask is not None:
            start = 0 if cache_update_index is None else cache_update_index
            mask = hub.within_window(self, ops.cast(attention_mask, "bool"), start)
            while len(mask.shape) < 4:
                mask = ops.expand_dims(mask, -3)
        dropout = hub.dropout_of_weights(self) if training else None
        mix = dot_product_attention(
            query,
            key,
            value,
            mask=mask,
            scale=hub.scale_of(self),
            flash_attention=FLASH_ATTENTION[self.implementation],
            attn_logits_soft_cap=hub.soft_cap_of(self),
            dropout=getattr(dropout, "rate", 0.0),
            seed=getattr(dropout, "seed_generator", None),
        )
        if mask is None or not self.averages_empty_rows:
            return mix
        reads = ops.swapaxes(ops.any(mask, axis=-1, keepdims=True), 1, 2)
        mean = ops.mean(value, axis=1, keepdims=True)
        return ops.where(reads, mix, ops.repeat(mean, query.shape[2] // key.shape[2], axis=2))

    _compute_attention: Any = score_and_mix  # as Llama, Mistral, Qwen and Gemma call it


class MultiHeadOnOurKernels(OnOurKernels):
    """For `CachedMultiHeadAttention`, whose method is Keras's: tappable, and returning a pair."""

    @tappable
    def _compute_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        training: bool | None = None,
        return_attention_scores: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        given = query, key, value, attention_mask, training
        if return_attention_scores:  # The whole matrix is needed then, so our kernels save nothing.
            return getattr(MultiHeadAttention, hub.SCORES_AND_MIXES)(unfused(self), *given)
        return self.score_and_mix(*given), None


@functools.cache
def converted_class(kind: type) -> type:
    """A subclass with the name and module of `kind`, so that a saved one loads as keras-hub's."""
    ours = MultiHeadOnOurKernels if issubclass(kind, MultiHeadAttention) else OnOurKernels
    return type(kind)(kind.__name__, (ours, kind), {"__module__": kind.__module__})


def put_on_our_kernels(layer: Any, implementation: str) -> str | None:
    """Changes `layer` itself, or returns the reason why it stays as it is."""
    if names := hub.overridden_methods(layer):
        return f"It is a {type(layer).__name__} with a `{names[0]}` of its own."
    if not layer.built:
        return "It has never been called, so its conversion cannot be checked. Call it once first."
    with hub.known_version(layer):
        if any(len(shape) != 3 for shape in hub.input_shapes(layer)):
            return "It attends over a grid, and only sequences can be converted."
        for averages in (False, True):
            if agrees_on_probe(layer, averages):
                change_class(layer, implementation, averages)
                return None
    return "On a random probe input, the converted layer gave different results."


def change_class(layer: Any, implementation: str, averages_empty_rows: bool) -> None:
    object.__setattr__(layer, "__class__", converted_class(layer.__class__))
    vars(layer).update(implementation=implementation, averages_empty_rows=averages_empty_rows)


def agrees_on_probe(layer: Any, averages_empty_rows: bool) -> bool:
    """Runs the layer's `call`, and compares keras-hub's attention method with ours inside it.

    Both methods get random queries, keys and values, as the layer's weights could hide a fault.
    """
    theirs, ours = (with_attributes(layer, sliding_window_size=PROBE_WINDOW) for _ in range(2))
    change_class(ours, "plain", averages_empty_rows)
    verdicts = []

    def both(*args: Any, **kwargs: Any) -> Any:
        results = [on_random_heads(side, args, kwargs) for side in (theirs, ours)]
        verdicts.append(are_close(*(keras.tree.flatten(x)[0] for x in results)))
        return results[0]

    inputs = [
        ops.zeros((*PROBE_MASK.shape[:2], shape[-1]), layer.compute_dtype)
        for shape in hub.input_shapes(layer)
    ]
    probed = with_attributes(layer, **{hub.SCORES_AND_MIXES: both})
    with keras.StatelessScope():
        probed.call(*inputs, attention_mask=ops.convert_to_tensor(PROBE_MASK))
    if len(verdicts) != 1:
        raise TypeError(f"its `call` runs `{hub.SCORES_AND_MIXES}` {len(verdicts)} times")
    return verdicts[0]


def on_random_heads(layer: Any, *arguments: Any) -> Any:
    """Runs the method, with seeded noise in place of each (batch, length, heads, width) tensor.

    Each call makes its own tensors, since on PyTorch Gemma scales the queries in place.
    """
    random = np.random.default_rng(0)

    def replaced(x: Any) -> Any:
        if len(getattr(x, "shape", ())) != 4:
            return x
        return ops.cast(random.standard_normal(x.shape, "float32"), dtype_of(x))

    args, kwargs = keras.tree.map_structure(replaced, arguments)
    return getattr(layer, hub.SCORES_AND_MIXES)(*args, **kwargs)


def are_close(theirs: Tensor, ours: Tensor) -> bool:
    # An accelerator rounds the products of float32 too.
    is_coarse = "16" in dtype_of(theirs) or on_accelerator(theirs)
    a, b = to_floats(theirs), to_floats(ours)
    return a.shape == b.shape and bool(np.abs(a - b).max() < (0.05 if is_coarse else 1e-4))
