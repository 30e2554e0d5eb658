"""Inside a user's `call` there is no graph to search, so a mask that is surely lost is refused."""

from typing import Any

import numpy as np

from keras_attention._arguments.inputs import mask_of
from keras_attention._backend.keras_graph import is_a_node_of, outermost_call
from keras_attention._backend.keras_private import SavedPart
from keras_attention._backend.modes import is_ragged

# With any of these, the caller may have hidden the padding in another way.
OTHER_MASKS = ("attention_mask", "attention_bias", "segment_ids")


class LostMaskCheck(SavedPart):
    """Refuses an unmasked sequence right after self-attention on a masked one of the same shape.

    Weights from before this check may have been trained on a lost mask. So weight files record
    it, and loading one that does not turns it off, along with the check for gaps.
    """

    def __init__(self) -> None:
        self.is_on = True

    def __call__(self, layer: Any, given: dict[str, Any], masks: dict[str, str]) -> None:
        call, (x, *others) = outermost_call(), map(given.get, masks)
        # A layer that takes a plain `mask` reads the sequence itself, whatever else it is given.
        name = "mask" if "mask" in masks.values() else [*masks.values()][1]
        reads_itself = name == "mask" or all(y is x or y is None for y in others)
        if call is None or not reads_itself or is_ragged(x):
            return
        named = [given.get(mask) for mask in masks.values()]
        has_mask = any(mask_of(x, mask) is not None for mask in named)
        shape = tuple(getattr(x, "shape", ()))
        was_masked = vars(call).pop("masked_shape", None) == shape
        if has_mask and len(masks) > 1:  # which pooling, the end of a sequence, is not
            call.masked_shape = shape
        # Padding usually follows the text, where a causal layer never reads it.
        is_causal = given.get("use_causal_mask") or getattr(layer, "causal", False)
        is_answered = any(mask is not None for mask in (*named, *map(given.get, OTHER_MASKS)))
        if not was_masked or has_mask or is_causal or is_answered:
            return
        if self.is_on and not is_a_node_of(call, layer):  # or it has searched that model's graph
            raise ValueError(
                f"'{layer.name}' has got no padding mask, but the attention just before it had one "
                f"for an input of the same shape, {shape}. So it would attend to padding. Keras "
                "drops the mask after `x + y`, after `keras.ops` and after many layers. Add with "
                f"`keras.layers.Add`, or take `mask` in your `call` and pass it on as `{name}`. If "
                f"this input has no padding, pass `{name}=True`."
            )

    def save_own_variables(self, store: Any) -> None:
        store["is_on"] = np.array([self.is_on])

    def load_own_variables(self, store: Any) -> None:
        self.is_on = "is_on" in store.keys() and bool(store["is_on"][0])  # noqa: SIM118 (not a dict)
