"""Finds inputs that a model takes, and what it does with each: mask, count, or look ids up."""

import contextlib
import itertools
from typing import Any, NoReturn

import numpy as np
from keras import layers

from keras_attention._backend.operation_kinds import COPIES, RESHAPES
from keras_attention._backend.operations import EagerOp, watching
from keras_attention._hooks.patching import intercepting
from keras_attention._stepping import sites
from keras_attention._stepping.model import SequenceModel
from keras_attention._stepping.roles import close, values
from keras_attention._stepping.trial import in_one_line
from keras_attention._stepping.wiring import kind_of


def first_call(model: SequenceModel, pad_id: int | None, with_masks: bool) -> None:
    """Tells the `model` what it finds. `with_masks` says that the steps may be given masks."""
    model.counters = [i for i in model.others if model.inputs.may_count_positions(i)]
    size, result = find_inputs(model, token=1 + (pad_id == 1))
    model.trial_others = model.random_others(size)
    ids = model.usable_tokens(result)
    ids = ids[ids != pad_id] if np.any(ids != pad_id) else np.zeros(1, "int32")
    choices = np.random.default_rng(0).integers(len(ids), size=model.trial_length)
    model.trial_tokens = ids[np.stack([choices, (choices + 1) % len(ids)])]  # which always differ
    if with_masks:
        outputs = model.chosen(model.on(model.trial_tokens)())
        model.needs_positive_numbers = any(np.isnan(values(x)).any() for x in outputs)
        model.takes_keras_mask = takes_keras_mask(model)


def find_inputs(model: SequenceModel, token: int) -> tuple[int, Any]:
    """A size for the other inputs' open axes, and the model's result for it."""
    errors = []
    named = [i for i in model.others if model.inputs.may_be_mask(i)]
    choices = subsets(named, model)
    for size, length, masks in itertools.product(model.sizes_to_try, model.lengths_to_try, choices):
        model.masks = masks
        model.trial_others = model.random_others(size)
        flat = model.inputs_for(np.full((1, length), token, "int32"))
        try:
            record, readers = record_readers(model, flat)
        except Exception as error:  # of any kind, as it is the user's code
            errors.append(error)
            continue
        if all(goes_with_targets(model, flat, i, record.result) for i in masks):
            model.trial_length = length
            model.embeddings = {
                i: [x.call.layer for x in calls if isinstance(x.call.layer, layers.Embedding)]
                for i, calls in enumerate(readers)
            }
            of_ids = [x for i in model.targets if len(flat[i].shape) == 2 for x in readers[i]]
            model.masks_zero = any(y is not None for x in of_ids for y in x.made[1::2])
            return size, record.result
    refuse(model, named, token, errors[0])


def record_readers(model: SequenceModel, flat: list[Any]) -> tuple[sites.Record, list[list[Any]]]:
    """A pass, and for each input the calls that take it as it is, but for its dtype and shape."""
    copies = {id(x): (x, i) for i, x in enumerate(flat)}

    def see(op: EagerOp) -> None:
        if kind_of(op) in COPIES | RESHAPES and op.outputs and id(op.inputs[0]) in copies:
            copies[id(op.outputs[0])] = op.outputs[0], copies[id(op.inputs[0])][1]

    with watching(lambda op: see(op) if op.inputs else None, intercepting):
        record = sites.record(lambda: model.call(flat))
    readers: list[list[sites.Record]] = [[] for _ in flat]
    for call in record.walk():
        if call.given and id(call.given[0]) in copies:
            readers[copies[id(call.given[0])][1]].append(call)
    return record, readers


def subsets(masks: list[int], model: SequenceModel) -> list[list[int]]:
    """The likeliest first: "decoder_padding_mask" goes with "decoder_token_ids"."""
    names = model.inputs.names
    sides = {names[i].partition("_")[0] for i in model.targets}
    of_others = {names[i].partition("_")[0] for i in model.others if i not in masks} - sides

    def doubt(subset: list[int]) -> int:
        return sum((names[i].partition("_")[0] in of_others) == (i in subset) for i in masks)

    every = (itertools.combinations(masks, n) for n in range(len(masks) + 1))
    return sorted(map(list, itertools.chain(*every)), key=doubt)


def goes_with_targets(model: SequenceModel, flat: list[Any], i: int, result: Any) -> bool:
    """Hiding the last token leaves the first output alone, as hiding a source's does not.

    That tells them apart where the source is as long as the tokens.
    """
    length = flat[i].shape[1]
    if length == 1 or all(flat[j].shape[1:2] != (length,) for j in model.others):
        return True
    hidden = model.inputs.converted(i, np.arange(length)[None] < length - 1)
    changed = model.chosen(model.call([*flat[:i], hidden, *flat[i + 1 :]]))
    pairs = [x for x in zip(changed, model.chosen(result), strict=True) if len(x[0].shape) > 1]
    return all(close(values(x)[:, :1], values(y)[:, :1], model.tolerance) for x, y in pairs)


def takes_keras_mask(model: SequenceModel) -> bool:
    """Whether a Keras mask that hides nothing leaves the outputs alone."""
    expected, model.takes_keras_mask = model.chosen(model.on(model.trial_tokens)()), True
    with contextlib.suppress(Exception):  # which is how a layer refuses a mask
        pairs = zip(model.chosen(model.on(model.trial_tokens)()), expected, strict=True)
        return all(close(values(x), values(y), model.tolerance) for x, y in pairs)
    return False


def refuse(model: SequenceModel, masks: list[int], token: int, error: Exception) -> NoReturn:
    name, length, model.masks = model.layer.name, model.lengths_to_try[0], masks
    tokens, short = np.full((1, length), token, "int32"), model.random_others(length - 1)
    alike = model.random_others(length)

    def runs(others: list[Any]) -> bool:
        model.trial_others = others
        with contextlib.suppress(Exception):
            return model.on(tokens)() is not None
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
            "`padding_mask` or `attention_mask`, and that of their positions in `position_ids`. "
            "`Stepper` takes a list of inputs as `target`."
        ) from error
    raise ValueError(
        f"'{name}' failed on random inputs, with {model.target_names} as the input that grows. If "
        f"that is another one, name it with `target`. It raised {in_one_line(error)}"
    ) from error
