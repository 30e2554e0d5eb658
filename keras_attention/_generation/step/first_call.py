"""Finds inputs that a model takes, and which of its masks go with the inputs that grow."""

import contextlib
import itertools
from typing import Any, NamedTuple, NoReturn

import numpy as np

from keras_attention._generation.step import embeddings, sites
from keras_attention._generation.step.model import Model
from keras_attention._generation.step.proof import in_one_line
from keras_attention._generation.step.roles import close, values


class FirstCall(NamedTuple):
    others: list[Any]  # one row of each other input
    record: sites.Record
    masks_zero: bool  # whether a layer makes a Keras mask from a target, as `mask_zero=True` does


def first_call(model: Model, token: int, tolerance: float) -> FirstCall:
    """Also tells the `model` its masks, its trial's length and the sizes of its embeddings."""
    errors = []
    named = [i for i in model.others if model.inputs.may_be_mask(i)]
    choices = subsets(named, model)
    for size, length in itertools.product(model.sizes_to_try, model.lengths_to_try):
        for masks in choices:
            model.masks = masks
            others, tokens = model.random_others(size), np.full((1, length), token, "int32")
            try:
                record = model.record(others, tokens)
            except Exception as error:  # of any kind, as it is the user's code
                errors.append(error)
                continue
            flat = model.in_order(others, *model.encode(tokens))
            if all(goes_with_targets(model, flat, i, record, tolerance) for i in model.masks):
                model.trial_length, model.id_counts = length, embeddings.sizes(model, flat, record)
                masks_zero = any(embeddings.is_masked(record, flat[i]) for i in model.targets)
                return FirstCall(model.random_others(size), record, masks_zero)
    refuse(model, named, token, errors[0])


def subsets(masks: list[int], model: Model) -> list[list[int]]:
    """The likeliest first: "decoder_padding_mask" goes with "decoder_token_ids"."""
    names = model.inputs.names
    sides = {names[i].partition("_")[0] for i in model.targets}
    of_others = {names[i].partition("_")[0] for i in model.others if i not in masks} - sides

    def doubt(subset: list[int]) -> int:
        return sum((names[i].partition("_")[0] in of_others) == (i in subset) for i in masks)

    every = (itertools.combinations(masks, n) for n in range(len(masks) + 1))
    return sorted(map(list, itertools.chain(*every)), key=doubt)


def goes_with_targets(
    model: Model, flat: list[Any], i: int, record: sites.Record, tolerance: float
) -> bool:
    """Hiding the last token leaves the first output alone, as hiding a source's does not.

    That tells them apart where the source is as long as the tokens.
    """
    length = flat[i].shape[1]
    if length == 1 or all(flat[j].shape[1:2] != (length,) for j in model.others):
        return True
    hidden = model.inputs.converted(i, np.arange(length)[None] < length - 1)
    changed = model.chosen(model.inputs.call([*flat[:i], hidden, *flat[i + 1 :]]))
    pairs = zip(changed, model.chosen(record.result), strict=True)
    return all(
        close(values(x)[:, :1], values(y)[:, :1], tolerance) for x, y in pairs if len(x.shape) > 1
    )


def takes_keras_mask(model: Model, others: list[Any], tokens: np.ndarray, tolerance: float) -> bool:
    """Whether a Keras mask that hides nothing leaves the outputs alone."""
    expected, model.takes_keras_mask = model.chosen(model.on(others, tokens)()), True
    with contextlib.suppress(Exception):  # which is how a layer refuses a mask
        pairs = zip(model.chosen(model.on(others, tokens)()), expected, strict=True)
        return all(close(values(x), values(y), tolerance) for x, y in pairs)
    return False


def refuse(model: Model, masks: list[int], token: int, error: Exception) -> NoReturn:
    name, length, model.masks = model.layer.name, model.lengths_to_try[0], masks
    tokens, short = np.full((1, length), token, "int32"), model.random_others(length - 1)
    alike = model.random_others(length)

    def runs(others: list[Any]) -> bool:
        with contextlib.suppress(Exception):
            return model.on(others, tokens)() is not None
        return False

    if runs(alike):
        growing = [
            spec.name
            for i, spec in enumerate(model.other_specs)
            if not runs([*alike[:i], short[i], *alike[i + 1 :]])
        ]
        raise ValueError(
            f"'{name}' needs {growing} to be as long as {model.target_names}, but only that grows. "
            "Compute them inside the model. The name of a mask of the tokens must end in "
            "`padding_mask` or `attention_mask`. `Stepper` takes a list of inputs as `target`."
        ) from error
    raise ValueError(
        f"'{name}' failed on random inputs, with {model.target_names} as the input that grows. If "
        f"that is another one, name it with `target`. It raised {in_one_line(error)}"
    ) from error
