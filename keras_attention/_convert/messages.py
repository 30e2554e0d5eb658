"""The warnings of `convert`: about attention that it has not converted."""

from collections import defaultdict
from typing import Any

from keras import layers

from keras_attention._backend.keras_private import all_layers
from keras_attention._base.attention_base import AttentionBase
from keras_attention._convert.hub import OnOurKernels
from keras_attention._convert.references import package_of, path_of

WHAT_IS_CONVERTED = (
    "It converts Keras's `MultiHeadAttention` and `GroupQueryAttention`, and the attention of "
    "keras-hub's GPT-2, BART, Whisper, Llama, Mistral, Qwen and Gemma."
)


def warnings_for(converted: Any, left: dict[Any, str]) -> list[str]:
    """`left` has the original layers that could not be converted, each with the reason."""
    found = [f"`convert` left '{path_of(x)}' as it is. {reason}" for x, reason in left.items()]
    for name, members in unknown_attention(converted, {type(x) for x in left}).items():
        more = f" and {len(members) - 1} more" if len(members) > 1 else ""
        found.append(
            f"`convert` does not know the class {name}, and left '{path_of(members[0])}'{more} "
            f"unchanged. {WHAT_IS_CONVERTED} In a layer of your own, call "
            "`ka.ops.dot_product_attention` to get the same savings in memory."
        )
    if not any(map(is_converted, all_layers(converted))):
        why = found.pop() if found else WHAT_IS_CONVERTED
        found.append(f"`convert` converted nothing in '{converted.name}'. {why}")
    return found


def is_converted(layer: Any) -> bool:
    """Whether this call of `convert`, or an earlier one, has converted `layer`."""
    return isinstance(layer, OnOurKernels) or getattr(layer, "keras_masks", False) is True


def unknown_attention(model: Any, already_named: set[type]) -> dict[str, list[Any]]:
    """Groups by class name the "Attention" layers that neither are nor contain a known one."""

    def is_known(layer: Any) -> bool:
        return (
            isinstance(layer, AttentionBase | OnOurKernels)
            or package_of(type(layer)) == "keras_attention"
            or type(layer) in (layers.Attention, layers.AdditiveAttention, *already_named)
        )

    found = defaultdict(list)
    for layer in all_layers(model):
        if "Attention" in type(layer).__name__ and not any(map(is_known, all_layers(layer))):
            found[type(layer).__name__].append(layer)
    return found
