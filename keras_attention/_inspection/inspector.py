"""Runs a model once under the tap, and names the attention calls that it makes."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import keras

from keras_attention._arguments import checks
from keras_attention._backend.keras_private import WEIGHING_METHODS, sublayers
from keras_attention._backend.modes import is_traced
from keras_attention._base.attention_base import AttentionBase
from keras_attention._base.layer import check_model, names_arguments, required_arguments
from keras_attention._convert.references import reachable
from keras_attention._hooks.keras_tap import KERAS_LAYERS, weighing_methods
from keras_attention._hooks.patching import holding
from keras_attention._hooks.tap import Call, Listener, listening, tapping
from keras_attention._inspection.by_hand import PAUSED, HandWritten, HandWrittenFinder, Rewrite
from keras_attention._inspection.lineage import Lineage
from keras_attention._inspection.strings import raise_if_untokenized, with_string_tensors
from keras_attention._inspection.weights import attention_of, flow_of
from keras_attention._layers.linear.layer import LinearAttention
from keras_attention._layers.pooling import AttentionPooling
from keras_attention._layers.recurrent.attention_rnn import AttentionRNN

LayerSelection: TypeAlias = str | keras.layers.Layer | Sequence[str | keras.layers.Layer] | None
ATTENDING_METHODS = ("call", "attend", "step", *WEIGHING_METHODS)
ATTENTION_LAYERS = (AttentionBase, AttentionPooling, AttentionRNN, LinearAttention, *KERAS_LAYERS)


class Inspector:
    def __init__(self, model: Any, inputs: Any, layers: LayerSelection) -> None:
        check_model(model)
        if hasattr(inputs, "element_spec") or isinstance(inputs, keras.utils.PyDataset):
            checks.refuse("inputs", "be one batch, as in `inputs, _ = next(iter(dataset))`", inputs)
        self.model, self.paths, self.refusal = model, paths_below(model), ""
        self.inputs = with_string_tensors(model, inputs)
        # The attention inside an `AttentionRNN` is reported under the RNN's path.
        self.inside_rnns = {
            attention_of(x): y for x, y in self.paths.items() if attention_of(x) != x
        }
        # Hand-written attention is found only in a run, so for messages it is guessed by name.
        self.attention_paths = [
            path
            for layer, path in self.paths.items()
            if (isinstance(layer, ATTENTION_LAYERS) or "Attention" in type(layer).__name__)
            and layer not in self.inside_rnns
        ]
        self.may_be_hand_written = True  # until a run has found no such attention
        self.choices = None if layers is None else self.paths_of(layers)

    def paths_of(self, layers: Any) -> list[str]:
        paths = {path: path for path in self.paths.values()} | self.paths | self.inside_rnns
        given = layers if isinstance(layers, list | tuple) else [layers]
        if not given or not all(
            x in paths or (isinstance(x, str) and x.rpartition(":")[0] in paths) for x in given
        ):
            checks.refuse(
                "layers", f"pick from {self.attention_paths or [*self.paths.values()]}", layers
            )
        return [str(paths.get(x, x)) for x in given]

    def run(
        self,
        stand_in: Callable[[str, Call], Any],
        by_hand: Callable[[str, HandWritten], None],
        rewrite: Rewrite = lambda _, x: x,
    ) -> tuple[Any, Lineage]:
        """Runs the model, and replaces each chosen attention call with `stand_in(key, call)`.

        `by_hand` is called for each chosen hand-written attention. `rewrite` is passed on to
        `HandWrittenFinder`. Returns the model's outputs, and the lineage of all its attention.
        Watching each operation is slow, so only the first run is sure to do it, and to give that.
        """
        calls, lineage = Counter[str](), Lineage(self.inputs)
        watches, self.may_be_hand_written = self.may_be_hand_written, False

        def next_key(layer: Any) -> tuple[str, bool]:
            """The key of the layer's next map, and whether that is chosen."""
            path = self.paths.get(layer, layer.name)
            key = f"{path}:{calls[path]}" if calls[path] else path
            calls[path] += 1
            return key, self.choices is None or any(covers(x, key) for x in self.choices)

        def found(attention: HandWritten) -> None:
            self.may_be_hand_written = True
            key, is_chosen = next_key(attention.site.layer)
            lineage.record(key, attention.flow)
            if is_chosen and attention.shape is None:
                self.refuse(
                    f"The heads of '{key}' share their values, and the sizes of its weights do not "
                    "show which axis holds the queries. Give an input whose length differs from "
                    "the number of heads, use `ka.ops.dot_product_attention` in that layer, or "
                    "pass `layers=[...]` without it."
                )
            if is_chosen:
                by_hand(key, attention)

        def listener(muted: tuple[Any, ...]) -> Listener:
            """Ignores the `muted` layers, whose calls are parts of a call that is already heard."""

            def heard(call: Call) -> Any:
                key, is_chosen = next_key(call.layer)
                if is_chosen and is_traced():
                    self.refuse(
                        f"'{key}' runs inside a traced function, such as `vectorized_map`, so its "
                        "attention weights cannot be read. Call the layer directly with "
                        "`return_attention_scores=True`, or pass `layers=[...]` without it."
                    )
                parts = call.layer, attention_of(call.layer)
                with listening(listener((*muted, *parts))), holding(PAUSED, True):
                    result = stand_in(key, call) if is_chosen else call.run()
                lineage.record(key, flow_of(call, result))
                return result

            return Listener(lambda x, name: name in ATTENDING_METHODS and x not in muted, heard)

        finder = HandWrittenFinder(found, rewrite, lineage)
        try:
            # The scope discards what the call assigns, such as a stateful RNN's states.
            with (
                tapping(weighing_methods(self.paths)),
                listening(listener(())),
                finder.searching() if watches else contextlib.nullcontext(),
                keras.StatelessScope(),
            ):
                outputs = call_on(self.model, lineage.inputs)
        except Exception as error:
            if self.refusal:  # without the paragraph that each enclosing layer has added
                raise ValueError(self.refusal) from None
            raise_if_untokenized(self.model, self.inputs, error)
            raise
        if not calls and not any(isinstance(layer, ATTENTION_LAYERS) for layer in self.paths):
            rule = (
                "hold an attention layer of this package or of Keras, or compute attention itself, "
                "with `dot_product_attention` or with a softmax whose result multiplies the values"
            )
            checks.refuse("model", rule, self.model)
        for choice in self.choices or []:
            if not any(covers(choice, key) for key in lineage.calls):
                checks.refuse("layers", f"pick from the layers that ran, {[*calls]}", choice)
        return outputs, lineage

    def refuse(self, message: str) -> NoReturn:
        self.refusal = message
        raise ValueError(message)


def call_on(model: Any, inputs: Any) -> Any:
    required = required_arguments(model)
    if names_arguments(model, inputs) and len(inputs) > 1:
        return model(**{**inputs, "training": False})
    if len(required) <= 1:
        return model(inputs, training=False)
    if not isinstance(inputs, list | tuple):
        rule = f"be a tuple or a dict of {required}, the arguments of the model's `call`"
        checks.refuse("inputs", rule, type(inputs))
    return model(*inputs, training=False)


def paths_below(model: Any) -> dict[Any, str]:
    """Each layer's path. A layer that several blocks share gets its shortest."""
    paths: dict[Any, str] = {}
    for layer, parent in reachable(model, sublayers):
        paths[layer] = layer.name if parent in (None, model) else f"{paths[parent]}/{layer.name}"
    return paths


def covers(choice: str, key: str) -> bool:
    return key == choice or key.startswith((f"{choice}/", f"{choice}:"))
