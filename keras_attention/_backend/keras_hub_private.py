"""All use of keras-hub's private names. It is never imported: its classes are known by name.

Each of these layers projects, turns by position and fills its cache in `call`, and then scores and
mixes in `_compute_attention(query, key, value, attention_mask, ...)`.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from keras_attention._backend.keras_private import projections
from keras_attention._backend.tensors import Tensor

CACHED = "CachedMultiHeadAttention"  # of GPT-2, BART and Whisper
QWEN, GEMMA = "QwenAttention", "CachedGemmaAttention"
ATTENTION_CLASSES = (CACHED, "LlamaAttention", "CachedMistralAttention", QWEN, GEMMA)
SCORES_AND_MIXES = "_compute_attention"
COMPUTING_METHODS = ("call", SCORES_AND_MIXES, "_masked_softmax", "_mask_sliding_window")
KNOWN_OPTIONS = {"attention_mask", "training", "cache_update_index"}  # after query, key and value


def hub_class_of(layer: Any) -> type | None:
    """The one of `ATTENTION_CLASSES` that `layer` is an instance of."""
    of_hub = (x for x in type(layer).__mro__ if x.__module__.startswith("keras_hub."))
    return next((x for x in of_hub if x.__name__ in ATTENTION_CLASSES), None)


def overridden_methods(layer: Any) -> list[str]:
    """Those that compute, and that a subclass or the layer itself has replaced."""
    kind = hub_class_of(layer)
    return [
        name
        for name in COMPUTING_METHODS
        if name in vars(layer) or getattr(type(layer), name, None) is not getattr(kind, name, None)
    ]


@contextlib.contextmanager
def known_version(layer: Any) -> Iterator[None]:
    """Explains the errors that come from a changed attention class."""
    try:
        # `CachedMultiHeadAttention` names each argument, so an unknown one fails by itself.
        _, _, _, *options = inspect.signature(getattr(layer, SCORES_AND_MIXES)).parameters
        if not is_of(layer, CACHED) and (unknown := sorted({*options} - KNOWN_OPTIONS)):
            raise TypeError(f"its `{SCORES_AND_MIXES}` takes {unknown}")
        yield
    except (TypeError, AttributeError) as error:
        raise RuntimeError(
            f"`convert` does not know the {type(layer).__name__} of this keras-hub: {error}. "
            "Upgrade keras_attention, or install keras-hub 0.26 to 0.32."
        ) from error


def is_of(layer: Any, *classes: str) -> bool:
    """Families differ by class, and not by `hasattr`, so that a renamed attribute is an error."""
    return getattr(hub_class_of(layer), "__name__", None) in classes


def scale_of(layer: Any) -> float:
    if not is_of(layer, GEMMA):
        return float(
            layer._inverse_sqrt_key_dim if is_of(layer, CACHED) else layer._inv_norm_factor
        )
    if layer.query_head_dim_normalize:
        return float(layer.head_dim**-0.5)
    return float((layer.hidden_dim // layer.num_query_heads) ** -0.5)


def soft_cap_of(layer: Any) -> float | None:
    return layer.logit_soft_cap if is_of(layer, GEMMA) else None


def dropout_of_weights(layer: Any) -> Any:
    """A `Dropout`, or None for Llama, Mistral and Qwen, whose `call` drops from the mix instead."""
    if is_of(layer, GEMMA):
        return layer.dropout_layer
    return layer._dropout_layer if is_of(layer, CACHED) else None


def within_window(layer: Any, mask: Tensor, first_position: Tensor) -> Tensor:
    """Qwen and Gemma add their window to the mask here. Mistral's block has done so already."""
    if not (is_of(layer, QWEN, GEMMA) and layer.use_sliding_window_attention):
        return mask
    return layer._mask_sliding_window(mask, cache_update_index=first_position)


def input_shapes(layer: Any) -> list[tuple[int | None, ...]]:
    """Of the tensors that its `call` takes by position."""
    dense = projections(layer) or {"query": layer.query_dense}
    roles = ("query", "value", "key") if is_of(layer, CACHED) else ("query",)
    return [tuple(dense[role].get_build_config()["input_shape"]) for role in roles]
