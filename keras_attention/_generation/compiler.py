"""Compiles one model's passes as well as it allows: by XLA, as a plain graph, or not at all."""

from collections.abc import Callable
from typing import Any

import keras

from keras_attention._backend import compiling
from keras_attention._backend.keras_private import all_layers
from keras_attention._backend.modes import in_nnx_mode, on_tensorflow
from keras_attention._backend.tensors import Nest
from keras_attention._stepping.model import SequenceModel
from keras_attention._stepping.trial import in_one_line

Updating = Callable[[Nest, Nest], tuple[Nest, Nest]]  # (state, argument) to (new state, result)
MOST_KEPT = 32


class Compiler:
    def __init__(self, model: SequenceModel) -> None:
        self.model, self.uses_xla = model, can_use_xla(model)
        self.remarks: list[str] = []  # for the summary
        self._kept: dict[Any, Any] = {}

    def in_a_graph(self, key: Any, function: Callable[[Nest], Nest], specs: Nest) -> Any:
        """One graph for all shapes that fit the `specs`. Without any, a few for similar shapes."""

        def on_refusal(error: Exception) -> None:
            remark = f"It runs without a graph, which raised {in_one_line(error)}"
            self.remarks += [remark] * (remark not in self.remarks)

        return self._once(
            (key, "graph"), lambda: compiling.for_all_shapes(function, specs, on_refusal)
        )

    def run(self, key: Any, function: Updating, state: Nest, argument: Nest) -> tuple[Nest, Nest]:
        """`function(state, argument)`, compiled once for each `key` and shape.

        It may reuse the memory of `state`, so only the new state is good afterwards.
        """
        if self.uses_xla:
            layer = self.model.layer
            xla = self._once(
                (key, "XLA"), lambda: compiling.for_each_shape(function, layer.variables)
            )
            try:
                return tuple(xla(state, argument))
            except compiling.xla_refusals() as error:
                self.uses_xla = False
                self.remarks.append(f"It runs without XLA, which raised {in_one_line(error)}")
        graph = self.in_a_graph(key, lambda both: function(*both), None)
        return tuple(graph((compiling.as_tensors(state), argument)))

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        self._kept[key] = self._kept.pop(key) if key in self._kept else make()  # the latest is last
        if len(self._kept) > MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        return self._kept[key]


def can_use_xla(model: SequenceModel) -> bool:
    parts = all_layers(model.layer)
    if not on_tensorflow():  # Keras's recurrent layers set attributes in every call
        return not (in_nnx_mode() and any(isinstance(x, keras.layers.RNN) for x in parts))
    # XLA would compile again for each length of a source, so there one graph serves all.
    is_known = all(None not in x.shape[1:] for x in model.other_specs)
    return is_known and all(x.supports_jit for x in parts)
