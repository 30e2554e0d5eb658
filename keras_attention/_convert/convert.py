"""`convert`: moves a model's attention to this package's kernels, and keeps its predictions."""

import contextlib
import warnings
from collections import Counter
from typing import Any

import keras
from keras import layers, ops

from keras_attention._arguments import checks
from keras_attention._backend.keras_hub_private import hub_class_of
from keras_attention._backend.keras_private import (
    copy_remat_mode,
    projections,
    replace_sublayer,
    set_quantization_config,
)
from keras_attention._base.layer import check_model, register
from keras_attention._base.projection import own_policy, quantization_config
from keras_attention._convert.copying import Copier
from keras_attention._convert.hub import OnOurKernels, put_on_our_kernels
from keras_attention._convert.messages import warnings_for
from keras_attention._convert.references import check_apart
from keras_attention._core.kernels import IMPLEMENTATIONS
from keras_attention._hooks.keras_tap import MULTI_HEAD
from keras_attention._layers.multi_head.layer import MultiHeadAttention


def convert(model: Any, implementation: str = "auto") -> Any:
    """Copies a model, and replaces its attention with this package's, which needs less memory.

    Keras's `MultiHeadAttention` and `GroupQueryAttention` layers become `ka.MultiHeadAttention`,
    however deeply they are nested. The attention layers of keras-hub's GPT-2, BART, Whisper, Llama,
    Mistral, Qwen and Gemma stay keras-hub layers, but compute attention with this package's
    kernels.

    The copy makes the same predictions as the original, also on padded batches. Layers keep their
    weights and names. Shared layers stay shared, and frozen layers stay frozen.

    An attention layer that cannot be converted stays as it is, and a warning says why. `convert`
    also warns if it converted nothing. It raises a `ValueError` if the copy would still refer to a
    layer or a weight of the original, as through a global variable. It raises a `RuntimeError` if
    a newer keras-hub has changed one of those attention classes in a way that it does not know.

    Args:
        model: A built Keras model or layer: functional, Sequential or subclassed. It is not
            modified.
        implementation: How the converted layers compute attention. `"plain"` builds the whole
            matrix of scores. `"tiled"` computes it in parts, so memory grows linearly with the
            length. `"auto"` chooses by the input's size.

    Returns:
        The converted copy. Compile it before you train it.

    Examples:
        >>> x = keras.Input((None, 8))
        >>> model = keras.Model(x, keras.layers.MultiHeadAttention(2, 4, name="self")(x, x))
        >>> isinstance(ka.convert(model).get_layer("self"), ka.MultiHeadAttention)
        True
    """
    checks.choice("implementation", implementation, IMPLEMENTATIONS)
    check_model(model)
    left: dict[Any, str] = {}
    converted = converted_copy(model, implementation, left)
    check_apart(converted, model)
    for message in warnings_for(converted, left):
        warnings.warn(message, stacklevel=2)
    return converted


def converted_copy(model: Any, implementation: str, left: dict[Any, str]) -> Any:
    """Converts all but the layers in `left`. A layer that fails is added to it, with the reason."""
    pairs, of_hub = {}, []

    def exchange(layer: Any) -> Any:
        if isinstance(layer, OnOurKernels) or layer in left:
            return None
        if hub_class_of(layer):
            of_hub.append(layer)
        elif isinstance(layer, MULTI_HEAD):
            try:
                pairs[layer] = our_layer_for(layer, implementation)
            except (ValueError, TypeError, NotImplementedError) as error:
                left[layer] = str(error)
        return pairs.get(layer)

    copier = Copier(exchange)
    converted = copier(model)
    # A projection that is also held elsewhere stays an `EinsumDense`, as its other holder expects.
    shared = shared_projections([*pairs], copier)
    if on_grids := [x for x, *_ in shared if projections(x)["query"].input_spec.ndim > 3]:
        reason = "It attends over a grid, and the model also uses one of its projections elsewhere."
        left |= dict.fromkeys(on_grids, reason)
        return converted_copy(model, implementation, left)
    for layer, role, dense in shared:
        replace_sublayer(pairs[layer], projections(pairs[layer])[role], copier(dense))
    for layer in of_hub:
        if why_not := put_on_our_kernels(copier(layer), implementation):
            left[layer] = why_not
    return converted


def shared_projections(exchanged: list[Any], copier: Copier) -> list[tuple[Any, str, Any]]:
    """Lists (layer, role, projection) for each projection whose weights are also held elsewhere."""
    found = [(x, role, dense) for x in exchanged for role, dense in projections(x).items()]
    holders = Counter(id(weight) for *_, dense in found for weight in dense.weights)

    def is_shared(weight: Any) -> bool:
        # The copier does not look inside the layers that it exchanges, so it met this elsewhere.
        was_copied = id(weight) in copier.copies or id(weight.value) in copier.copies
        return was_copied or holders[id(weight)] > 1

    return [(x, role, dense) for x, role, dense in found if any(map(is_shared, dense.weights))]


@register
class GroupedQueryAttention(MultiHeadAttention):
    """The converted form of Keras's `GroupQueryAttention`.

    Like Keras's layer, it leaves the masks on its inputs. It also saves its weights under that
    layer's class name and private attribute names, because a user's block may create Keras's layer
    again on loading.
    """

    _erases_masks = False

    def __dir__(self) -> list[str]:
        return [x for x in super().__dir__() if x.startswith("_") or not x.endswith("_dense")]


def our_layer_for(layer: Any, implementation: str) -> MultiHeadAttention:
    if type(layer) not in MULTI_HEAD:
        raise TypeError(
            f"It is a {type(layer).__name__}, a subclass, which may compute attention differently."
        )
    kind, config = MultiHeadAttention, layer.get_config()
    if isinstance(layer, layers.GroupQueryAttention):
        kind = GroupedQueryAttention
        config |= {"num_heads": config.pop("num_query_heads"), "key_dim": config.pop("head_dim")}
    config |= {"dtype": own_policy(layer), "keras_masks": True, "implementation": implementation}
    ours = kind.from_config(config)
    copy_remat_mode(ours, layer)
    if layer.built:
        with contextlib.ExitStack() as scopes:  # for the weights' paths
            for name in layer.path.split("/")[:-1]:
                scopes.enter_context(keras.name_scope(name))
            ours.build_from_config(layer.get_build_config())
        if len(layer.weights) != sum(len(x.weights) for x in projections(layer).values()):
            raise ValueError("It has weights outside the projections that `convert` knows.")
        for role, dense in projections(layer).items():
            copy_projection(projections(ours)[role], dense)
    return ours


def copy_projection(ours: Any, theirs: Any) -> None:
    """Copies a projection's weights, LoRA, quantization, remat mode and frozen state to `ours`."""
    if type(theirs) is not layers.EinsumDense:
        raise TypeError(
            f"Its '{theirs.name}' projection is a {type(theirs).__name__}, not an `EinsumDense`."
        )
    ours.dtype_policy = own_policy(theirs)
    if (config := quantization_config(theirs)) is not None:
        set_quantization_config(ours, config)
    copy_remat_mode(ours, theirs)
    if theirs.lora_enabled:
        ours.enable_lora(theirs.lora_rank, lora_alpha=theirs.lora_alpha)
    ours.trainable = theirs.trainable
    sources = {weight.name: weight for weight in theirs.weights}
    if sources.keys() != {weight.name for weight in ours.weights}:
        raise ValueError(f"Its '{theirs.name}' projection has unknown weights, {[*sources]}.")
    for weight in ours.weights:
        weight.assign(ops.reshape(ops.copy(sources[weight.name].value), weight.shape))
        weight.trainable = sources[weight.name].trainable
