"""Where the tap sits in Keras's own attention layers, and in their subclasses.

It is where they turn scores into weights, so whatever a subclass does around that stays.
"""

from collections.abc import Iterable
from typing import Any

from keras import layers

from keras_attention._backend.keras_private import WEIGHING_METHODS
from keras_attention._hooks.patching import Method

MULTI_HEAD = (layers.MultiHeadAttention, layers.GroupQueryAttention)
KERAS_LAYERS = (*MULTI_HEAD, layers.Attention)  # which `AdditiveAttention` is too


def weighing_methods(among: Iterable[Any]) -> set[Method]:
    """Those that these layers run: Keras's own, or a subclass's override."""
    kinds = {type(layer) for layer in among if isinstance(layer, KERAS_LAYERS)}
    found = set()
    for kind in kinds:
        for name in WEIGHING_METHODS:
            found |= {*[(owner, name) for owner in kind.__mro__ if name in vars(owner)][:1]}
    return found
