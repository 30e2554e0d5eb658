"""Ablates attention heads one at a time, and measures the effect on the model's outputs."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from keras_attention._arguments import checks
from keras_attention._backend.tensors import Tensor, dtype_of, to_floats
from keras_attention._base.attention_base import AttentionBase
from keras_attention._hooks.patching import intercepting
from keras_attention._hooks.tap import Call
from keras_attention._inspection.by_hand import Found, Place
from keras_attention._inspection.listening import Choice, Listening
from keras_attention._inspection.weights import MIXES_HEADS
from keras_attention._layers.recurrent.attention_rnn import AttentionRNN


def head_effects(
    model: Any, inputs: Any, measure: Callable[[Any], Any], *, layers: Choice = None
) -> dict[str, np.ndarray]:
    """Measures how much each attention head matters, by switching off one head at a time.

        effect = measure(outputs without the head) - measure(outputs with every head)

    A head is switched off by setting its output to zero before the output projection. The model
    runs once for each head, and is not modified.

    `LinearAttention` and layers with no heads of their own are skipped. Hand-written attention is
    skipped with a warning if its weights have no heads axis.

    Args:
        model: A built Keras model or layer that contains multi-head attention.
        inputs: One batch, in the form that the model takes. If the model's `call` has several
            arguments, pass a tuple of them, or a dict by argument name.
        measure: A function from the model's outputs to a number, such as a loss or the logit of one
            class. It may also return an array.
        layers: The layers to measure, as keys of `attention_maps` or as layer objects. A block
            selects every layer inside it. The default is all layers.

    Returns:
        A dict with the same keys as `attention_maps` uses, for the layers that were measured. Each
            value is a NumPy array of shape (heads,). If `measure` returns an array, that array's
            axes follow the heads axis.

    Examples:
        >>> x = keras.Input((None, 8))
        >>> model = keras.Model(x, ka.MultiHeadAttention(4, 2, name="self")(x, x))
        >>> ka.inspection.head_effects(model, np.ones((1, 3, 8)), keras.ops.sum)["self"].shape
        (4,)
    """
    if not callable(measure):
        checks.refuse("measure", "be a function from the model's outputs to a number", measure)
    silencer = Silencer(Listening(model, inputs, layers))
    whole = to_floats(measure(silencer.outputs(without=None)))
    headless = [key for key, found in silencer.by_hand.items() if found.heads is None]
    why = f"No head of {headless} can be silenced, as no heads axis was found in their weights"
    if not silencer.heads:
        rule = "call a multi-head attention layer (one of `layers`, if you pass that)"
        checks.refuse("model", f"{rule}. {why}" if headless else rule, model)
    if headless:
        warnings.warn(f"{why}. The result leaves those layers out.", stacklevel=2)

    def effect(key: str, head: int) -> np.ndarray:
        result = to_floats(measure(silencer.outputs(without=(key, head))))
        if key in silencer.by_hand and np.isnan(result).any() and not np.isnan(whole).any():
            raise ValueError(
                f"A head of '{key}' cannot be silenced: when its weights are 0, `measure` gives "
                "NaN. The layer may divide the weights by their sum. Pass `layers=[...]` without "
                "this layer."
            )
        return np.asarray(result - whole)

    return {
        key: np.array([effect(key, head) for head in range(count)])
        for key, count in [*silencer.heads.items()]
    }


class Silencer:
    """Runs a model with one head switched off. A first run, with every head, counts the heads."""

    def __init__(self, listening: Listening) -> None:
        self.listening = listening
        self.heads: dict[str, int] = {}  # how many each key has
        self.by_hand: dict[str, Found] = {}

    def outputs(self, without: tuple[str, int] | None) -> Any:
        silent_key, silent_head = without or ("", -1)
        silent_by_hand = self.by_hand.get(silent_key)

        def cleared(x: Tensor, heads: np.ndarray | None) -> Tensor:
            return x * ops.cast(np.asarray(heads) != silent_head, dtype_of(x))

        def stand_in(key: str, call: Call) -> Any:
            def silence(mix: Tensor, axis: int) -> Tensor:
                self.heads[key] = count = mix.shape[axis]
                heads = np.arange(count).reshape(-1, *[1] * (-axis - 1))
                return cleared(mix, heads) if key == silent_key else mix

            layer = call.layer.attention if isinstance(call.layer, AttentionRNN) else call.layer
            if call.name == MIXES_HEADS:
                mix, weights = call.run()
                return silence(mix, -2), weights
            if not isinstance(layer, AttentionBase):
                return call.run()
            with changing_the_mix(layer, lambda mix: silence(mix, -3)):
                return call.run()

        def change(place: Place, x: Tensor) -> Tensor:
            if silent_by_hand is None or silent_by_hand.place != place:
                return x
            return cleared(x, silent_by_hand.heads)

        return self.listening.run(stand_in, self.note, change)

    def note(self, key: str, found: Found) -> None:
        self.by_hand.setdefault(key, found._replace(weights=lambda: None))  # to free its tensors
        if found.heads is not None:
            self.heads[key] = found.heads.size


def changing_the_mix(layer: AttentionBase, change: Callable[[Tensor], Tensor]) -> Any:
    """A context that applies `change` to the mix before `project_output`, in a layer with heads."""
    if not layer._base_mechanism.expected.heads:
        return contextlib.nullcontext()

    def project_output(method: Any, called: Any, mix: Tensor, query: Tensor) -> Tensor:
        return method(called, change(mix) if called is layer else mix, query)

    owner = next(x for x in layer._base_mechanism.methods.__mro__ if "project_output" in vars(x))
    return intercepting(owner, "project_output", project_output)
