"""Where the tap sits in Keras's own attention layers, and in their subclasses.

It is where they turn scores into weights, so whatever a subclass does around that stays.
"""

from collections.abc import Iterable
from typing import Any

from keras import layers

from keras_attention._backend.keras_private import WEIGHING_METHODS
from keras_attention._hooks.patching import PatchTarget, missing

MULTI_HEAD = (layers.MultiHeadAttention, layers.GroupQueryAttention)
KERAS_LAYERS = (*MULTI_HEAD, layers.Attention)  # which `AdditiveAttention` is too


def weighing_methods(among: Iterable[Any]) -> set[PatchTarget]:
    """Those that these layers run: Keras's own, or a subclass's override."""
    found = set()
    for kind in {type(layer) for layer in among if isinstance(layer, KERAS_LAYERS)}:
        for name in WEIGHING_METHODS[:2] if issubclass(kind, MULTI_HEAD) else WEIGHING_METHODS[2:]:
            owners = [x for x in kind.__mro__ if name in vars(x)]
            # A subclass's override is of no use either, once Keras has stopped calling it.
            if not any(x.__module__.startswith("keras.") for x in owners):
                raise missing(kind, name)
            found.add((owners[0], name))
    return found
