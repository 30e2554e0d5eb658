"""A model as `Generator` sees it: from tokens to the logits of each next token."""

from typing import Any, NamedTuple

import numpy as np
from keras import layers, ops, tree

from keras_attention._arguments import checks
from keras_attention._backend.tensors import Nest, Tensor, is_floating, to_floats
from keras_attention._base.layer import is_declared
from keras_attention._stepping.inputs import Inputs
from keras_attention._stepping.model import SequenceModel
from keras_attention._stepping.sites import Site

ONE_HOT = """

    inputs = [{inputs}]
    one_hot = [keras.ops.one_hot(x, {width}) if x is inputs[{i}] else x for x in inputs]
    model = keras.Model(inputs, model({given}))
"""
ONE_HOT_ALONE = """

    ids = keras.Input((None,), dtype="int32")
    model = keras.Model(ids, model(keras.ops.one_hot(ids, {width})))
"""
HUB_TOKENS = {"token_ids", "decoder_token_ids"}  # which some families list before their images


class LanguageModel(SequenceModel):
    def __init__(self, inputs: Inputs, target: Any, output: Any) -> None:
        is_hub_s = target is None and {"token_ids"} == {*inputs.names} & HUB_TOKENS
        self.target = inputs.number_of("token_ids" if is_hub_s else target)
        check_tokens(inputs, self.target)
        super().__init__(inputs, [self.target])
        self.output, self.is_backbone = output, is_backbone(inputs.layer)

    def read(self, given: Nest) -> tuple[list[Tensor], Tensor, Tensor | None, list[Tensor]]:
        """The caller's other inputs and prompts, and any mask and positions of the prompts."""
        optional = [*self.masks, *self.counters]
        found = self.inputs.read("inputs", given, [*optional, *self.others, self.target], optional)
        masks, counters = ([found[i] for i in x if i in found] for x in (self.masks, self.counters))
        others = [found[i] for i in self.others]
        return others, found[self.target], masks[0] if masks else None, counters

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
        count = min(outputs, self.id_count(self.target) or outputs)
        return np.arange(1, count, dtype="int32")

    def encode(self, tokens: np.ndarray) -> tuple[list[Tensor], Tensor | None]:
        return [ops.convert_to_tensor(tokens, "int32")], None


class Vocabulary(NamedTuple):
    """What the trial has shown of a model's tokens."""

    inputs: int
    outputs: int
    filler: int  # for positions that are still to come. Not padding, of which a model may take note
    gives_probabilities: bool
    gives_log_probabilities: bool

    @classmethod
    def of(cls, model: LanguageModel, root: Site, pad_id: int | None) -> "Vocabulary":
        def are_probabilities(x: np.ndarray) -> bool:
            sum_to_one = np.allclose(x.sum(-1), 1, atol=min(10 * model.tolerance, 0.1))
            return bool((x >= 0).all() and sum_to_one and not model.is_backbone)

        output = to_floats(*model.chosen(root.example))
        outputs = model.layer.token_embedding.input_dim if model.is_backbone else output.shape[-1]
        # Where no embedding reads the tokens as they are, a start token may still be no output.
        readers = [x for x in root.walk() if isinstance(x.layer, layers.Embedding) and x.given[0]]
        sizes = [x.layer.input_dim for x in readers if x.given[0].varies]
        inputs = model.id_count(model.target) or max([outputs, *sizes])
        return cls(
            inputs,
            outputs,
            int(pad_id != 1 and inputs > 1),
            are_probabilities(output),
            are_probabilities(np.exp(np.minimum(output, 1))),
        )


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
