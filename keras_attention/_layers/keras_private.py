"""All use of Keras's private names. `tests/test_keras_private.py` fails if one moves."""

import json
import re
from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.saving import serialization_lib

__all__ = ["get_keras_mask", "set_keras_mask"]


def sublayers(layer: Any) -> list[Any]:
    """The layers that `layer` holds itself, not those further down."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def take_inputs_unconverted(layer: Any) -> None:
    """As Keras's text layers do: strings are no tensors of other backends."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


def serialize_part(layer: Any) -> Any:
    """A sublayer's config, by which it loads as one layer however many others hold it."""
    # While saving, Keras marks a config as shared from the second time that it sees the layer.
    # It also marks the first, but by then the holder's config has a copy of that one.
    keras.saving.serialize_keras_object(layer)
    return keras.saving.serialize_keras_object(layer)


def deserialize_part(config: dict[str, Any]) -> Any:
    """The inverse of `serialize_part`. In files of 0.1.0 the first holder has no mark."""
    content = re.sub(r', "shared_object_id": \d+', "", json.dumps(config, default=str))
    if "shared_object_id" in config and (first := serialization_lib.get_shared_object(content)):
        return first
    layer = keras.saving.deserialize_keras_object(config)
    if "shared_object_id" not in config:
        serialization_lib.record_object_after_deserialization(layer, content)
    return layer
