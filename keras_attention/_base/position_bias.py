"""Biases that are computed from the positions, so their whole matrix is never needed at once."""

from collections.abc import Callable
from typing import Any, TypeVar

from keras import ops

from keras_attention._arguments import checks
from keras_attention._arguments.failures import expect
from keras_attention._backend.keras_private import deserialize_part
from keras_attention._backend.portable import is_minus_infinity
from keras_attention._backend.tensors import Tensor, broadcasts_to, dtype_of, is_floating
from keras_attention._base.layer import BaseLayer

Method = TypeVar("Method", bound=Callable[..., Tensor])


class PositionBias(BaseLayer):
    """The base class for a bias on the scores that depends on the positions of query and key.

    Subclass it and override `bias`. Then pass an instance as the `position_bias` of an attention
    layer. A bias of -inf hides a key, so a subclass can also define a sparse attention pattern.

    A subclass may have trainable weights. Create them in `__init__` or in `build`.

    Examples:
        >>> class EveryOther(ka.PositionBias):
        ...     def bias(self, query_positions, key_positions):
        ...         return keras.ops.where((query_positions - key_positions) % 2 == 0, 0.0, -np.inf)
        >>> layer, x = ka.ScaledDotProductAttention(position_bias=EveryOther()), np.ones((1, 4, 8))
        >>> layer(x, x, return_attention_scores=True)[1].numpy()[0, 0].tolist()
        [0.5, 0.0, 0.5, 0.0]
    """

    def bias(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """Computes the bias that is added to the scaled scores. Subclasses must override it.

        Do not assume that the positions start at 0 or are in order. The attention layer may ask for
        one tile of the score matrix, or for the slots of a cache.

        Args:
            query_positions: int32, of shape (batch or 1, 1, queries, 1).
            key_positions: int32, of shape (batch or 1, 1, 1, keys).

        Returns:
            Floats that broadcast to (batch, heads, queries, keys). A bias of -inf hides a key.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define `bias(self, query_positions, key_positions)`."
        )

    def call(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """Returns `bias(query_positions, key_positions)`. Calling the layer also builds it."""
        return self.bias(query_positions, key_positions)


def hides_nothing(bias: Method) -> Method:
    """Marks a `bias` that is never -inf, to skip that check. An override loses the mark."""
    vars(bias)["hides"] = False
    return bias


def hides(layer: PositionBias) -> bool:
    return getattr(layer.bias, "hides", True)


def members(argument: Any) -> list[Any]:
    """The biases in a `position_bias` argument, which holds none, one, or a list of them."""
    if isinstance(argument, list | tuple):
        return list(argument)
    return [] if argument is None else [argument]


def read_biases(argument: Any, trainable: bool = True) -> Any:
    """Checks the argument, and loads each config in it. A saved bias knows if it is frozen."""
    found = []
    for given in members(argument):
        found.append(bias := deserialize_part(given) if isinstance(given, dict) else given)
        if not isinstance(bias, PositionBias):
            rule = "be a `PositionBias`, or a list of them; pass a tensor as `attention_bias`"
            checks.refuse("position_bias", rule, argument)
        if not trainable and bias is given:
            bias.trainable = False
    return found if found and isinstance(argument, list | tuple) else next(iter(found), None)


def build_and_check(layer: PositionBias, heads: int) -> None:
    queries, keys = heads + 1, heads + 2  # distinct sizes reveal swapped axes
    bias = layer(ops.zeros((1, 1, queries, 1), "int32"), ops.zeros((1, 1, 1, keys), "int32"))
    name, bias = f"{type(layer).__name__}.bias()", ops.convert_to_tensor(bias)
    if not is_floating(bias):
        rule = "be floating-point; to hide keys, return `ops.where(allowed, 0.0, -math.inf)`"
        checks.refuse(name, rule, dtype_of(bias))
    full = (1, heads, queries, keys)
    if not broadcasts_to(tuple(bias.shape), full):
        rule = (
            f"broadcast to (batch, heads, queries, keys), which is {full} in a test call, as the "
            f"attention has {heads} head{'s' * (heads > 1)}"
        )
        checks.refuse_shape(name, rule, bias.shape)


def expect_no_lookahead(layer: PositionBias, length: Tensor, then: Tensor) -> Tensor:
    """Refuses a pattern that is causal only in part, as a prefix's is, for a cache of `length`.

    Such a pattern is meant to replace the causal mask, which a step always applies. One that is
    alike in both directions, such as a window, is meant to be combined with it.
    """
    earlier = ops.reshape(ops.arange(length - 1, dtype="int32"), (-1, 1, 1, 1))
    hides_next = is_minus_infinity(ops.cast(layer.bias(earlier, earlier + 1), "float32"))
    hides_previous = is_minus_infinity(ops.cast(layer.bias(earlier + 1, earlier), "float32"))
    looks_ahead = ops.any(~hides_next) & ops.any(hides_next & ~hides_previous)
    message = (
        f"{type(layer).__name__} lets some queries attend to later keys, which a `step` has not "
        "seen yet. Call the layer on the whole sequence instead. If the pattern is meant to be "
        "causal, make it hide every key after its query."
    )
    return expect(~looks_ahead, message, then)
