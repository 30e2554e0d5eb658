"""The `position_bias` argument: how a layer checks, saves and applies its biases."""

from typing import Any

from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.keras_private import deserialize_part, serialize_part
from keras_attention._backend.tensors import Tensor, dtype_of, is_floating
from keras_attention._base.position_bias import PositionBias
from keras_attention._core.modifiers import Positional
from keras_attention._core.substitution import CurrentWeights


class HeldBiases:
    """Hides the bias layers from Keras until `attach`, so their weights come after the layer's."""

    def __init__(self, given: Any) -> None:
        self.is_list = isinstance(given, list | tuple)
        members = given if self.is_list else [] if given is None else [given]
        self.were_saved = any(isinstance(x, dict) for x in members)
        self.layers = [deserialize_part(x) if isinstance(x, dict) else x for x in members]
        if not all(isinstance(x, PositionBias) for x in self.layers):
            rule = "be a `PositionBias`, or a list of them; pass a tensor as `attention_bias`"
            checks.refuse("position_bias", rule, given)
        self.is_attached = not self.layers

    def as_given(self, members: list[Any]) -> Any:
        return members if self.is_list else members[0]

    def attach(self, owner: Any, heads: int) -> None:
        if self.is_attached:
            return
        for layer in self.layers:
            build_and_check(layer, heads)
            if not owner.trainable and not self.were_saved:
                layer.trainable = False
        owner.position_bias, self.is_attached = self.as_given(list(self.layers)), True

    def build_any_unbuilt(self, heads: int) -> None:
        for layer in self.layers:
            if not layer.built:
                build_and_check(layer, heads)

    def modifiers(self, queries: Tensor, keys: Tensor) -> list[Positional]:
        return [
            Positional(queries, keys, CurrentWeights(x.weights), x, getattr(x.bias, "hides", True))
            for x in self.layers
        ]

    def get_config(self) -> Any:
        return self.as_given([serialize_part(x) for x in self.layers]) if self.layers else None


def build_and_check(layer: PositionBias, heads: int) -> None:
    queries, keys = heads + 1, heads + 2  # distinct sizes reveal swapped axes
    bias = layer(ops.zeros((1, 1, queries, 1), "int32"), ops.zeros((1, 1, 1, keys), "int32"))
    name, bias = f"{type(layer).__name__}.bias()", ops.convert_to_tensor(bias)
    if not is_floating(bias):
        rule = "be floating-point; to hide keys, return `ops.where(allowed, 0.0, -math.inf)`"
        checks.refuse(name, rule, dtype_of(bias))
    full = (1, heads, queries, keys)
    sizes = zip(reversed(bias.shape), reversed(full), strict=False)
    if len(bias.shape) > 4 or any(size not in (1, expected) for size, expected in sizes):
        rule = (
            f"broadcast to (batch, heads, queries, keys), which is {full} in a test call, as the "
            f"attention has {heads} head{'s' * (heads > 1)}"
        )
        checks.refuse_shape(name, rule, bias.shape)
