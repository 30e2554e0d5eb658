"""`convert`: Keras's multi-head layers become ours, and nothing that a model predicts changes."""

import contextlib
import warnings
from typing import Any

import keras
from keras import layers, ops

from keras_attention._convert.copying import Copier
from keras_attention._core import checks
from keras_attention._core.attention import IMPLEMENTATIONS
from keras_attention._layers.keras_private import projections
from keras_attention._layers.keras_tap import MULTI_HEAD
from keras_attention._layers.layer import check_model, register
from keras_attention._layers.multi_head import MultiHeadAttention
from keras_attention._layers.projection import own_policy


def convert(model: Any, implementation: str = "auto") -> Any:
    """A copy of `model` in which Keras's `MultiHeadAttention` and `GroupQueryAttention` are ours.

    The copy predicts what the original does, on padded batches too. Layers at any depth keep their
    weights, names, sharing and frozen state. It is not compiled, and the original is untouched. A
    layer that cannot be converted stays as it is, and a warning says why.

    Args:
        model: A built Keras model or layer: functional, Sequential or subclassed.
        implementation: For the new layers: `"plain"`, `"tiled"` (linear memory) or `"auto"`.

    Examples:
        >>> x = keras.Input((None, 8))
        >>> model = keras.Model(x, keras.layers.MultiHeadAttention(2, 4, name="self")(x, x))
        >>> isinstance(ka.convert(model).get_layer("self"), ka.MultiHeadAttention)
        True
    """
    checks.choice("implementation", implementation, IMPLEMENTATIONS)
    check_model(model)
    reasons = []

    def exchange(layer: Any) -> Any:
        try:
            return counterpart(layer, implementation) if isinstance(layer, MULTI_HEAD) else None
        except (ValueError, TypeError, NotImplementedError) as error:
            reasons.append(f"`convert` left '{layer.path or layer.name}' as it is. {error}")
            return None

    converted = Copier(exchange)(model)
    for reason in reasons:
        warnings.warn(reason, stacklevel=2)
    return converted


@register
class GroupedQueryAttention(MultiHeadAttention):
    """What Keras's layer of this name becomes.

    That one leaves its inputs' masks alone. And a user's block makes it anew when it is loaded, so
    this one's weights are saved under its class name and its attribute names, the private ones.
    """

    _erases_masks = False

    def __dir__(self) -> list[str]:
        return [x for x in super().__dir__() if x.startswith("_") or not x.endswith("_dense")]


def counterpart(layer: Any, implementation: str) -> MultiHeadAttention:
    if type(layer) not in MULTI_HEAD:
        raise TypeError(f"It is a {type(layer).__name__}, a subclass, which may compute otherwise.")
    kind, config = MultiHeadAttention, layer.get_config()
    if isinstance(layer, layers.GroupQueryAttention):
        kind = GroupedQueryAttention
        config |= {"num_heads": config.pop("num_query_heads"), "key_dim": config.pop("head_dim")}
    config |= {"dtype": own_policy(layer), "keras_masks": True, "implementation": implementation}
    ours = kind.from_config(config)
    if layer.built:
        with contextlib.ExitStack() as scopes:  # for the weights' paths
            for name in layer.path.split("/")[:-1]:
                scopes.enter_context(keras.name_scope(name))
            ours.build_from_config(layer.get_build_config())
        for role, dense in projections(layer).items():
            take_over(projections(ours)[role], dense)
    return ours


def take_over(ours: Any, theirs: Any) -> None:
    """A projection's weights, with its LoRA, its quantization and what is frozen."""
    if type(theirs) is not layers.EinsumDense:
        raise TypeError(f"Its '{theirs.name}' projection is a {type(theirs).__name__}.")
    ours.dtype_policy = own_policy(theirs)
    if theirs.lora_enabled:
        ours.enable_lora(theirs.lora_rank, lora_alpha=theirs.lora_alpha)
    ours.trainable = theirs.trainable
    sources = {weight.name: weight for weight in theirs.weights}
    if sources.keys() != {weight.name for weight in ours.weights}:
        raise ValueError(f"Its '{theirs.name}' projection has unknown weights, {[*sources]}.")
    for weight in ours.weights:
        weight.assign(ops.reshape(ops.copy(sources[weight.name].value), weight.shape))
        weight.trainable = sources[weight.name].trainable
