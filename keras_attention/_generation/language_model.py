"""A model as `Generator` sees it: from tokens to the logits of each next token."""

from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_attention._arguments import checks
from keras_attention._backend.tensors import Nest, Tensor, is_floating
from keras_attention._generation.step.inputs import Inputs, is_declared
from keras_attention._generation.step.model import Model

NO_CALL = """'{name}' has no `call`, so it does not say how its parts give logits. Join them in a
model of their own, as its `train_step` does. For an `encoder` and a `decoder`:

    source = keras.Input((None,), dtype="int32")
    tokens = keras.Input((None,), dtype="int32")
    model = keras.Model([source, tokens], model.decoder(tokens, model.encoder(source)))
"""
ONE_HOT = """

    inputs = [{inputs}]
    one_hot = [keras.ops.one_hot(x, {width}) if x is inputs[{i}] else x for x in inputs]
    model = keras.Model(inputs, model({given}))
"""
ONE_HOT_ALONE = """

    ids = keras.Input((None,), dtype="int32")
    model = keras.Model(ids, model(keras.ops.one_hot(ids, {width})))
"""


class LanguageModel(Model):
    def __init__(self, inputs: Inputs, target: Any, output: Any) -> None:
        self.target = inputs.number_of(target)
        check_tokens(inputs, self.target)
        super().__init__(inputs, [self.target])
        self.output, self.is_backbone = output, is_backbone(inputs.layer)

    def read(self, given: Nest) -> tuple[list[Tensor], Tensor, Tensor | None]:
        """The caller's other inputs, prompts, and the prompts' mask, which may be left out."""
        found = self.inputs.read(
            "inputs", given, [*self.masks, *self.others, self.target], self.masks
        )
        masks = [found[i] for i in self.masks if i in found]
        return [found[i] for i in self.others], found[self.target], masks[0] if masks else None

    def chosen(self, result: Nest) -> list[Tensor]:
        named = outputs_by_name(self.layer, result)
        choice = self.output
        if choice is None:
            has_decoder = self.is_backbone and "decoder_sequence_output" in named
            choice = "decoder_sequence_output" if has_decoder else 0
        if isinstance(choice, int) and -len(named) <= choice < len(named):
            choice = [*named][choice]
        if not isinstance(choice, str) or choice not in named:
            checks.refuse("output", f"be one of the outputs {[*named]}, or its index", self.output)
        if len(getattr(named[choice], "shape", ())) != 3:
            rule = (
                "have an output of shape (batch, length, vocabulary), for the next token at each "
                "position. Pick one of several with `output`, and give a recurrent layer "
                "`return_sequences=True`"
            )
            checks.refuse("model", rule, {name: tuple(x.shape) for name, x in named.items()})
        return [named[choice]]

    def logits_of(self, output: Tensor) -> Tensor:
        """From the chosen output, at any of its positions."""
        if not self.is_backbone:
            return output
        # T5 has this setting, and scales its hidden states if it is on.
        if getattr(self.layer, "tie_embedding_weights", False):
            output = output * output.shape[-1] ** -0.5
        return self.layer.token_embedding(output, reverse=True)

    def usable_tokens(self, result: Nest) -> np.ndarray:
        outputs = self.logits_of(self.chosen(result)[0]).shape[-1]
        count = min(outputs, (self.id_counts or {}).get(self.target, outputs))
        return np.arange(1, count, dtype="int32")

    def encode(self, tokens: np.ndarray) -> tuple[list[Tensor], Tensor | None]:
        return [ops.convert_to_tensor(tokens, "int32")], None


def outputs_by_name(layer: Any, result: Nest) -> dict[str, Any]:
    """In the order that the model lists them."""
    declared = getattr(layer, "output", None) if is_declared(layer) else None
    if isinstance(result, dict):
        order = declared if isinstance(declared, dict) else result
        return {name: result[name] for name in order}
    outputs = tree.flatten(result)
    names = getattr(layer, "output_names", None) or []
    if len({*names}) != len(outputs):
        names = [f"output_{i}" for i in range(len(outputs))]
    return dict(zip(names, outputs, strict=True))


def is_backbone(layer: Any) -> bool:
    """Whether it is one of keras-hub's, which return hidden states."""
    kinds = {(x.__module__.partition(".")[0], x.__name__) for x in type(layer).__mro__}
    return ("keras_hub", "Backbone") in kinds and getattr(
        layer, "token_embedding", None
    ) is not None


def check_has_call(model: Any) -> None:
    if isinstance(model, keras.Model) and type(model).call is keras.Model.call:
        raise ValueError(NO_CALL.format(name=model.name))


def check_tokens(inputs: Inputs, i: int) -> None:
    spec = inputs.specs[i]
    if len(spec.shape) == 2:
        return
    message = (
        f"`target` must name the input of the tokens, (batch, length), but {spec.name!r} is "
        f"{spec.shape}"
    )
    if len(spec.shape) == 3 and is_floating(spec):
        is_dict = isinstance(inputs.structure, dict)
        given = "*one_hot" if len(inputs.arguments) > 1 and not is_dict else "one_hot"
        if is_dict:
            given = "**" * inputs.by_name + f"dict(zip({sorted(inputs.structure)}, one_hot))"
        lines = ONE_HOT if len(inputs.specs) > 1 or is_dict else ONE_HOT_ALONE
        message += ". If it is one-hot, wrap the model so, and give `Generator` `pad_id=None`:\n"
        shapes = [((None,), "int32") if x is spec else (x.shape[1:], x.dtype) for x in inputs.specs]
        listed = ", ".join(f'keras.Input({shape}, dtype="{dtype}")' for shape, dtype in shapes)
        message += lines.format(inputs=listed, i=i, width=spec.shape[2], given=given)
    raise ValueError(message)
