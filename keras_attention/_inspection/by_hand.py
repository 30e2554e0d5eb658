"""Finds hand-written attention while a model runs: attention outside our layers and Keras's.

That means a call of Keras's or our `dot_product_attention`, or a softmax whose result then weights
a sum of values.
"""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from keras import layers, ops, tree

from keras_attention._backend.keras_private import dot_product_attention_of_backend, is_a_graph
from keras_attention._backend.modes import is_abstract
from keras_attention._backend.operations import (
    EagerOp,
    axis_of_softmax,
    softmax_functions,
    watching,
)
from keras_attention._backend.tensors import Tensor, to_floats, widen
from keras_attention._base.attend import Attend
from keras_attention._convert.references import package_of
from keras_attention._hooks.patching import holding, intercepting
from keras_attention._inspection.lineage import Flow, Lineage
from keras_attention._inspection.mixing import MixFinder, WeightsPath
from keras_attention._layers.functions import dot_product_attention


class CallSite(NamedTuple):
    layer: Any
    number: int  # how many softmaxes and attention functions the layer has run before
    input_shape: tuple[int, ...]  # of the layer's first tensor


class HandWritten(NamedTuple):
    """One attention, as the model has just computed it."""

    site: CallSite
    flow: Flow
    shape: tuple[int, ...] | None  # of its map. None if nothing tells the heads from the queries.
    weights: Callable[[], np.ndarray]
    # Each head's number, shaped to broadcast against the tensor that `rewrite` gets at this site.
    heads: np.ndarray | None


Rewrite = Callable[[CallSite, Tensor], Tensor]
PAUSED = ContextVar("paused", default=False)  # inside an attention that is already known


class HandWrittenFinder:
    def __init__(
        self, found: Callable[[HandWritten], None], rewrite: Rewrite, lineage: Lineage
    ) -> None:
        """`rewrite` may replace the result of each softmax and of each attention function."""
        self.found, self.rewrite, self.lineage = found, rewrite, lineage
        self.running: list[tuple[Any, Any]] = []  # layers and their arguments, outermost first
        self.counts = Counter[Any]()
        self.mix_finder = MixFinder(lambda path, mix: found(from_softmax(path, mix)), lineage)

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
            stack.enter_context(watching(self.see, intercepting))
            yield

    def where_visible(self, stand_in: Callable[..., Any]) -> Callable[..., Any]:
        """Skips `stand_in` for traced calls, which have no values, and inside another attention."""

        def either(method: Any, /, *args: Any, **kwargs: Any) -> Any:
            if PAUSED.get() or not self.running or is_abstract([args, kwargs]):
                return method(*args, **kwargs)
            with holding(PAUSED, True):
                return stand_in(method, *args, **kwargs)

        return either

    def layer_call(self, method: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.running.append((layer, [args, kwargs]))
        try:
            return method(layer, *args, **kwargs)
        finally:
            self.running.pop()

    def see(self, op: EagerOp) -> None:
        self.lineage.see(op)
        if self.mix_finder.paths and not PAUSED.get():
            with holding(PAUSED, True):
                self.mix_finder.see(op)

    def next_site(self) -> CallSite:
        """A bare softmax layer counts as part of the layer whose code calls it."""
        *outer, (layer, arguments) = self.running
        is_bare = isinstance(layer, layers.Softmax | layers.Activation)
        if is_bare and outer and not is_a_graph(outer[-1][0]):
            layer, arguments = outer[-1]
        self.counts[layer] += 1
        shape = getattr(first_array(arguments), "shape", ())
        return CallSite(layer, self.counts[layer] - 1, tuple(shape))

    def softmax_layer(self, call: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        """Follows a `Softmax` layer's output after its mask, which zeroes a fully masked row."""
        weights, axes = call(layer, *args, **kwargs), np.ravel(layer.axis)
        return self.softmax([args, kwargs], int(axes[0]), weights) if len(axes) == 1 else weights

    def softmax_function(self, function: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        axis = axis_of_softmax(*args[1:], **kwargs)
        return self.softmax([args, kwargs], axis, function(*args, **kwargs))

    def softmax(self, arguments: Any, axis: int, weights: Tensor) -> Tensor:
        weights, scores = self.rewrite(site := self.next_site(), weights), first_array(arguments)
        self.mix_finder.follow(WeightsPath(site, scores, axis % len(weights.shape), weights))
        return weights

    def our_function(self, call: Any, attend: Attend, query: Any, key: Any, value: Any) -> Any:
        """Tensors are (batch, heads, length, width) here."""

        def weights() -> np.ndarray:
            return to_floats(widen(call(attend._replace(needs_weights=True), query, key, value)[1]))

        site, (mix, *rest) = self.next_site(), call(attend, query, key, value)
        shape, heads = (*query.shape[:3], key.shape[2]), np.arange(query.shape[1])[:, None, None]
        self.found(HandWritten(site, Flow(query, [key, value], mix), shape, weights, heads))
        return self.rewrite(site, mix), *rest

    def function_of_keras(self, function: Any, query: Any, key: Any, value: Any, **kw: Any) -> Any:
        """Tensors are (batch, length, heads, width) here."""
        site, mix = self.next_site(), function(query, key, value, **kw)
        batch, queries, count, _ = query.shape
        shape, heads = (batch, count, queries, key.shape[1]), np.arange(count)[:, None]
        weights = functools.partial(weights_of_function, query, key, value, **kw)
        self.found(HandWritten(site, Flow(query, [key, value], mix), shape, weights, heads))
        return self.rewrite(site, mix)


def first_array(arguments: Any) -> Any:
    return next((x for x in tree.flatten(arguments) if hasattr(x, "shape")), None)


def weights_of_function(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> np.ndarray:
    """Keras's function gives no weights, so ours is run on the same arguments."""
    kept = []

    def keep(call: Any, attend: Attend, *tensors: Tensor) -> Any:
        kept.append(call(attend._replace(needs_weights=True), *tensors))
        return kept[0]

    if options.get("mask") is not None:
        options["mask"] = ops.cast(options["mask"], "bool")
    with intercepting(Attend, "__call__", keep):
        dot_product_attention(query, key, value, **options)
    return to_floats(widen(kept[0][1]))


def from_softmax(path: WeightsPath, mix: Tensor) -> HandWritten:
    """Lays the weights out as (batch, heads, queries, keys), if they have heads."""
    sizes, candidates = [*map(int, path.scores.shape)], path.axes_with_the_same_values()
    order = sorted(range(len(sizes)), key=lambda axis: axis == path.axis)
    shape, heads = tuple(sizes[axis] for axis in order), None
    # Gemma has two axes of heads: those of the keys, and the queries' heads that share each.
    has_heads = len(sizes) == 4 or (len(sizes) == 5 and len(candidates) == 2)
    queries = axis_of_queries(path, candidates or order[-2:-1]) if has_heads else order[-2]
    if has_heads:
        order.sort(key=lambda axis: (axis == path.axis, axis == queries))
        of_heads = [sizes[axis] for axis in order[1:-2]]
        shape = (shape[0], math.prod(of_heads), *(sizes[axis] for axis in order[-2:]))
        heads = np.arange(shape[1]).reshape(1, *of_heads, 1, 1).transpose(np.argsort(order))

    def weights() -> np.ndarray:
        return path.restored(to_floats(widen(path.weights))).transpose(order).reshape(shape)

    flow = Flow(path.scores, [path.values], mix, is_scores=True)
    return HandWritten(path.site, flow, None if queries is None else shape, weights, heads)


def axis_of_queries(path: WeightsPath, candidates: list[int]) -> int | None:
    """There are several candidates if heads share their values. None if nothing decides."""
    sizes = path.scores.shape
    if package_of(type(path.site.layer)) == "keras_hub":  # whose layers all have the heads first
        return candidates[-1]
    lengths = (sizes[path.axis], *path.site.input_shape[1:-1])
    if len(fitting := [axis for axis in candidates if sizes[axis] in lengths]) == 1:
        return fitting[0]
    return candidates[-1] if sum(sizes[axis] > 1 for axis in candidates) <= 1 else None
