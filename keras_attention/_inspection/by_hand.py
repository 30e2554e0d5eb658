"""Finds hand-written attention while a model runs: attention outside our layers and Keras's.

That means a call of Keras's or our `dot_product_attention`, or a softmax whose result then weights
a sum of values.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from keras import layers, ops

from keras_attention._backend.keras_private import dot_product_attention_of_backend, is_a_graph
from keras_attention._backend.modes import is_abstract
from keras_attention._backend.operations import axis_of_softmax, softmax_functions, watching
from keras_attention._backend.tensors import Tensor
from keras_attention._base.attend import Attend
from keras_attention._hooks.patching import intercepting
from keras_attention._inspection.mixing import Follower, Softmax
from keras_attention._layers.functions import dot_product_attention

Place = tuple[Any, int]  # a layer, and how many softmaxes and attention functions it ran before


class Found(NamedTuple):
    """One attention, as the model has just computed it."""

    place: Place
    shape: tuple[int, ...]  # of its map
    weights: Callable[[], Tensor]
    # Each head's number, shaped to broadcast against the tensor that `change` gets for this place.
    heads: np.ndarray | None


Change = Callable[[Place, Tensor], Tensor]


class Finder:
    def __init__(self, found: Callable[[Found], None], change: Change | None = None) -> None:
        """`change` may replace the result of each softmax and of each attention function."""
        self.found, self.change = found, change or (lambda _, x: x)
        self.running: list[Any] = []  # the layers whose calls have begun, outermost first
        self.counts = Counter[Any]()
        self.follower = Follower(lambda softmax, rows: found(from_softmax(softmax, rows)))
        self.is_paused = False

    @contextlib.contextmanager
    def searching(self) -> Iterator[None]:
        stand_ins = {
            (layers.Softmax, "call"): self.softmax_layer,
            **dict.fromkeys(softmax_functions(), self.softmax_function),
            dot_product_attention_of_backend(): self.function_of_keras,
            (Attend, "__call__"): self.our_function,
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(intercepting(layers.Layer, "__call__", self.layer_call))
            for method, stand_in in stand_ins.items():
                stack.enter_context(intercepting(*method, self.where_visible(stand_in)))
            stack.enter_context(watching(self.operation, intercepting))
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def where_visible(self, stand_in: Callable[..., Any]) -> Callable[..., Any]:
        """Skips `stand_in` for traced calls, which have no values, and inside another attention."""

        def either(method: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.is_paused or not self.running or is_abstract([args, kwargs]):
                return method(*args, **kwargs)
            with self.paused():
                return stand_in(method, *args, **kwargs)

        return either

    def layer_call(self, method: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.running.append(layer)
        try:
            return method(layer, *args, **kwargs)
        finally:
            self.running.pop()

    def operation(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if self.follower.traces and not self.is_paused:
            with self.paused():
                self.follower.see(name, inputs, outputs)

    def next_place(self) -> Place:
        """A bare softmax layer counts as part of the layer whose code calls it."""
        *outer, layer = self.running
        if isinstance(layer, layers.Softmax | layers.Activation) and outer:
            layer = layer if is_a_graph(outer[-1]) else outer[-1]
        self.counts[layer] += 1
        return layer, self.counts[layer] - 1

    def softmax_layer(self, call: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        """Follows a `Softmax` layer's output after its mask, which zeroes a fully masked row."""
        weights, axes = call(layer, *args, **kwargs), np.ravel(layer.axis)
        return self.softmax(weights, int(axes[0])) if len(axes) == 1 else weights

    def softmax_function(self, function: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        return self.softmax(function(*args, **kwargs), axis_of_softmax(*args[1:], **kwargs))

    def softmax(self, weights: Tensor, axis: int) -> Tensor:
        weights = self.change(place := self.next_place(), weights)
        self.follower.follow(Softmax(weights, axis, place))
        return weights

    def our_function(self, call: Any, attend: Attend, query: Any, key: Any, value: Any) -> Any:
        """Tensors are (batch, heads, length, width) here."""

        def weights() -> Tensor:
            return call(attend._replace(needs_weights=True), query, key, value)[1]

        shape, heads = (*query.shape[:3], key.shape[2]), np.arange(query.shape[1])[:, None, None]
        self.found(Found(place := self.next_place(), shape, weights, heads))
        mix, *rest = call(attend, query, key, value)
        return self.change(place, mix), *rest

    def function_of_keras(self, function: Any, query: Any, key: Any, value: Any, **kw: Any) -> Any:
        """Tensors are (batch, length, heads, width) here."""
        batch, queries, heads, _ = query.shape
        found = Found(
            place := self.next_place(),
            (batch, heads, queries, key.shape[1]),
            lambda: weights_of_function(query, key, value, **kw),
            np.arange(heads)[:, None],
        )
        self.found(found)
        return self.change(place, function(query, key, value, **kw))


def weights_of_function(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Keras's function gives no weights, so ours is run on the same arguments."""
    kept = []

    def keep(call: Any, attend: Attend, *tensors: Tensor) -> Any:
        kept.append(call(attend._replace(needs_weights=True), *tensors))
        return kept[0]

    if options.get("mask") is not None:
        options["mask"] = ops.cast(options["mask"], "bool")
    with intercepting(Attend, "__call__", keep):
        dot_product_attention(query, key, value, **options)
    return kept[0][1]


def from_softmax(softmax: Softmax, rows: int) -> Found:
    """Lays the weights out as (batch, heads, queries, keys), if they have heads.

    `rows` is how many of them read the same values, which tells the queries' axis from the heads'.
    """
    order = list(range(len(softmax.shape)))
    order.append(order.pop(softmax.axis))
    sizes = [int(softmax.weights.shape[axis]) for axis in order]
    if len(order) == 4 and sizes[1] == rows != sizes[2]:  # the queries come before the heads
        order[1:3], sizes[1:3] = order[2:0:-1], sizes[2:0:-1]
    # Gemma has two axes of heads: those of the keys, and the queries' heads that share each.
    is_grouped = len(order) == 5 and sizes[2] * sizes[3] == rows
    shape, heads = tuple(sizes), None
    if len(order) == 4 or is_grouped:
        shape = (sizes[0], math.prod(sizes[1:-2]), *sizes[-2:])
        heads = np.arange(shape[1]).reshape(1, *sizes[1:-2], 1, 1).transpose(np.argsort(order))

    def weights() -> Tensor:
        return ops.reshape(ops.transpose(softmax.weights, order), shape)

    return Found(softmax.source, shape, weights, heads)
