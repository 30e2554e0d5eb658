"""What changes without each head."""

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
    """For each head, `measure(outputs)` without it, less `measure(outputs)` with it.

    A head is taken out by zeroing its mix, before the output projection. The model runs once for
    each head, and is left as it was. Layers that have no heads are left out. So is attention
    written by hand whose weights have no axis of heads, and a warning names it.

    Args:
        model: As in `attention_maps`, with multi-head attention.
        inputs: As in `attention_maps`.
        measure: From the model's outputs to a number, such as a loss or one class's logit.
        layers: As in `attention_maps`.

    Returns:
        (heads,) for each key that `attention_maps` would give. If `measure` gives an array, its
        axes follow.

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
    why = f"No head of {headless} can be silenced, as their weights have no known axis of heads"
    if not silencer.heads:
        rule = "call a multi-head attention layer, among those picked"
        checks.refuse("model", f"{rule}. {why}" if headless else rule, model)
    if headless:
        warnings.warn(f"{why}. They are left out.", stacklevel=2)

    def effect(key: str, head: int) -> np.ndarray:
        result = to_floats(measure(silencer.outputs(without=(key, head))))
        if key in silencer.by_hand and np.isnan(result).any() and not np.isnan(whole).any():
            raise ValueError(
                f"A head of '{key}' cannot be silenced: with weights of 0 the measure is NaN, as "
                "when a layer divides them by their sum. Leave it out with `layers=[...]`."
            )
        return np.asarray(result - whole)

    return {
        key: np.array([effect(key, head) for head in range(count)])
        for key, count in [*silencer.heads.items()]
    }


class Silencer:
    """Runs a model without one head. The first run, with every head, shows which there are."""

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
    """Inside, `change` comes before the layer's `project_output`, if it has heads of its own."""
    if not layer._base_mechanism.expected.heads:
        return contextlib.nullcontext()

    def project_output(method: Any, called: Any, mix: Tensor, query: Tensor) -> Tensor:
        return method(called, change(mix) if called is layer else mix, query)

    owner = next(x for x in layer._base_mechanism.methods.__mro__ if "project_output" in vars(x))
    return intercepting(owner, "project_output", project_output)
