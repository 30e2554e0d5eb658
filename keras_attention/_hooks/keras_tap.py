"""The tap on Keras's own attention layers, and on their subclasses.

It sits where they turn scores into weights, so whatever a subclass does around that stays.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from keras import layers

from keras_attention._backend import keras_private
from keras_attention._hooks.patching import intercepting
from keras_attention._hooks.tap import Call, hear, untapped

MULTI_HEAD = (layers.MultiHeadAttention, layers.GroupQueryAttention)
KERAS_LAYERS = (*MULTI_HEAD, layers.Attention)  # which `AdditiveAttention` is too


class KerasCall(Call):
    """The first argument has the shape of the weights, and so has the result or its last part."""

    def run_with_weights(self) -> tuple[Any, Any]:
        result = self.run()
        return result, result[1] if isinstance(result, tuple) else result

    def count_weights(self) -> int:
        return math.prod(next(iter(self.arguments.values())).shape)


class HeadsCall(KerasCall):
    """From projected queries, keys and values to the mix, and the weights or None."""

    def run_with_weights(self) -> tuple[Any, Any]:
        result, weights = super().run_with_weights()
        if weights is None:  # and asking for them would have changed the output of padded queries
            with untapped(twin := keras_private.unfused(self.layer)):
                _, weights = self._replace(layer=twin).run()
        return result, weights

    def count_weights(self) -> int:
        bound = self.bind()  # a subclass may take them as *args or **kwargs
        given = dict(zip(("self", "query", "key"), bound.args, strict=False), **bound.kwargs)
        query, key = given["query"], given["key"]
        along = getattr(self.layer, "attention_axes", None) or (1,)
        return math.prod(query.shape[:-1]) * math.prod(key.shape[axis] for axis in along)


@contextlib.contextmanager
def tapping_keras(among: Iterable[Any]) -> Iterator[None]:
    """Inside, the listener also hears layers of the classes that are `among` these."""
    kinds = (HeadsCall, KerasCall, KerasCall)
    with contextlib.ExitStack() as stack:
        for cls in {type(layer) for layer in among if isinstance(layer, KERAS_LAYERS)}:
            for name, kind in zip(keras_private.WEIGHING_METHODS, kinds, strict=True):
                if owner := next((x for x in cls.__mro__ if name in vars(x)), None):
                    stack.enter_context(intercepting(owner, name, functools.partial(hear, kind)))
        yield
