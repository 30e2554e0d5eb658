"""Runs a model once under the tap, and names the attention calls that it makes."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import keras

from keras_attention._arguments import checks
from keras_attention._backend.keras_private import WEIGHING_METHODS, sublayers
from keras_attention._backend.modes import is_traced
from keras_attention._base.attention_base import AttentionBase
from keras_attention._base.layer import check_model, names_arguments, required_arguments
from keras_attention._hooks.keras_tap import KERAS_LAYERS, weighing_methods
from keras_attention._hooks.tap import Call, Listener, listening, tapping
from keras_attention._inspection.by_hand import Change, Finder, Found
from keras_attention._layers.linear.layer import LinearAttention
from keras_attention._layers.pooling import AttentionPooling
from keras_attention._layers.recurrent.attention_rnn import AttentionRNN

Choice: TypeAlias = str | keras.layers.Layer | Sequence[str | keras.layers.Layer] | None
METHODS = ("call", "attend", "step", *WEIGHING_METHODS)
ATTENTION_LAYERS = (AttentionBase, AttentionPooling, AttentionRNN, LinearAttention, *KERAS_LAYERS)


class Listening:
    def __init__(self, model: Any, inputs: Any, layers: Choice) -> None:
        check_model(model)
        if hasattr(inputs, "element_spec") or isinstance(inputs, keras.utils.PyDataset):
            checks.refuse("inputs", "be one batch, as in `inputs, _ = next(iter(dataset))`", inputs)
        self.model, self.inputs, self.paths, self.refusal = model, inputs, paths_below(model), ""
        inner = {layer.attention for layer in self.paths if isinstance(layer, AttentionRNN)}
        # Hand-written attention is found only in a run, so for messages it is guessed by name.
        self.known = [
            path
            for layer, path in self.paths.items()
            if (isinstance(layer, ATTENTION_LAYERS) or "Attention" in type(layer).__name__)
            and layer not in inner
        ]
        self.choices = None if layers is None else self.read_choices(layers)

    def read_choices(self, layers: Any) -> list[str]:
        paths = {
            **{path: path for path in self.paths.values()},
            **self.paths,
            # The attention inside an `AttentionRNN` is reported under the RNN's path.
            **{x.attention: path for x, path in self.paths.items() if isinstance(x, AttentionRNN)},
        }
        given = layers if isinstance(layers, list | tuple) else [layers]
        if not given or not all(
            x in paths or (isinstance(x, str) and x.rpartition(":")[0] in paths) for x in given
        ):
            checks.refuse("layers", f"pick from {self.known or [*self.paths.values()]}", layers)
        return [str(paths.get(x, x)) for x in given]

    def run(
        self,
        stand_in: Callable[[str, Call], Any],
        by_hand: Callable[[str, Found], None],
        change: Change | None = None,
    ) -> Any:
        """Runs the model, and replaces each chosen attention call with `stand_in(key, call)`.

        `by_hand` is called for each chosen hand-written attention. `change` is passed on to
        `Finder`. Returns the model's outputs.
        """
        calls, keys = Counter[str](), []

        def key_if_chosen(layer: Any) -> str | None:
            path = self.paths.get(layer, layer.name)
            keys.append(key := f"{path}:{calls[path]}" if calls[path] else path)
            calls[path] += 1
            is_chosen = self.choices is None or any(covers(x, key) for x in self.choices)
            return key if is_chosen else None

        def found(attention: Found) -> None:
            if (key := key_if_chosen(attention.place[0])) is not None:
                by_hand(key, attention)

        finder = Finder(found, change)

        def listener(muted: tuple[Any, ...]) -> Listener:
            """Ignores the `muted` layers, whose calls are parts of a call that is already heard."""

            def heard(call: Call) -> Any:
                inner = call.layer.attention if isinstance(call.layer, AttentionRNN) else None
                with listening(listener((*muted, id(call.layer), id(inner)))), finder.paused():
                    return hear(call)

            return Listener(lambda layer, name: name in METHODS and id(layer) not in muted, heard)

        def hear(call: Call) -> Any:
            if (key := key_if_chosen(call.layer)) is None:
                return call.run()
            if is_traced():
                self.refuse(
                    f"'{key}' runs inside a traced function, such as `vectorized_map`, so its "
                    "attention weights cannot be read. Call the layer directly with "
                    "`return_attention_scores=True`, or pass `layers=[...]` without it."
                )
            return stand_in(key, call)

        try:
            # The scope discards what the call assigns, such as a stateful RNN's states.
            with (
                tapping(weighing_methods(self.paths)),
                listening(listener(())),
                finder.searching(),
                keras.StatelessScope(),
            ):
                outputs = call_on(self.model, self.inputs)
        except Exception:
            if self.refusal:  # without the paragraph that each enclosing layer has added
                raise ValueError(self.refusal) from None
            raise
        if not keys and not any(isinstance(layer, ATTENTION_LAYERS) for layer in self.paths):
            rule = (
                "hold an attention layer of this package or of Keras, or compute attention itself, "
                "with `dot_product_attention` or with a softmax whose result multiplies the values"
            )
            checks.refuse("model", rule, self.model)
        for choice in self.choices or []:
            if not any(covers(choice, key) for key in keys):
                checks.refuse("layers", f"pick from the layers that ran, {[*calls]}", choice)
        return outputs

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
    paths, waiting = {model: model.name}, deque([(model, "")])
    while waiting:
        parent, prefix = waiting.popleft()
        for layer in sublayers(parent):
            if layer not in paths:
                paths[layer] = prefix + layer.name
                waiting.append((layer, f"{paths[layer]}/"))
    return paths


def covers(choice: str, key: str) -> bool:
    return key == choice or key.startswith((f"{choice}/", f"{choice}:"))
