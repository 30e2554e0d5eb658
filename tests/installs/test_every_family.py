"""Walks through every task of the installed keras-hub that writes text. `make hub` runs this.

What it finds goes into the table of `docs/migration.md`.
"""

import re
import warnings

import keras
import keras_hub
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import assert_close
from tests.installs import manual_table
from tests.installs.families import (
    EVERY_FAMILY,
    greedy_by_the_whole_model,
    hub,
    logits_of,
    padded_batch,
    side_of,
)

NEW_TOKENS = 6  # with which every text is longer than the families' windows
# The base classes, and a draft model that raises an error when it is called.
WRITE_NO_TEXT = {"CausalLM", "Seq2SeqLM", "AudioToText", "Gemma4AssistantCausalLM"}
# The families that `Generator` may refuse, each with a pattern that its reason must match.
MAY_BE_REFUSED = {"PaliGemma": "response_mask|reads later positions"}
# Those that it may recompute although keras-hub's own cache is right. The manual says why.
MAY_BE_RECOMPUTED = {"RWKV-7", "BLIP-2 with OPT", "T5Gemma 2"}


def names_to_walk():
    """The installed families, and then the name of each task that belongs to none of them."""
    installed = {name: x for name, x in EVERY_FAMILY.items() if x.is_installed}
    known = {getattr(hub, x.task) for x in installed.values() if x.task}
    tasks = {name: x for name, x in vars(hub).items() if isinstance(x, type)}
    unknown = [name for name, x in tasks.items() if issubclass(x, hub.CausalLM) and x not in known]
    return [*installed, *sorted({*unknown} - WRITE_NO_TEXT)]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", names_to_walk())
def test_a_family_works_or_is_refused_for_a_true_reason(name):
    assert name in EVERY_FAMILY, f"keras-hub has a new task, {name}. Add it to families.py."
    model = EVERY_FAMILY[name]()
    batch = padded_batch(model)
    expected = greedy_by_the_whole_model(model, batch, NEW_TOKENS)
    row = dict.fromkeys(("Generator", "own cache", "convert", "maps"), "fails")
    try:
        row["own cache"] = own_cache(model, batch, expected[0][1])
        row["convert"] = conversion(model, batch)
        row["maps"] = maps(model, batch)
        row["Generator"] = generation(model, batch, expected, MAY_BE_REFUSED.get(name))
    finally:
        print(f"\n{name}: {row}")
        manual_table.write(name, {"Colab": row["Generator"]} if manual_table.IS_COLAB else row)
    if row["own cache"] == "right" and name not in MAY_BE_RECOMPUTED:
        assert row["Generator"] != "recomputed"


def generation(model, batch, expected, reason):
    """Compares a call on the padded batch, and a stream of its shortest prompt."""
    try:
        generator = ka.Generator(model, None)
        result = generator(batch, NEW_TOKENS)
    except ValueError as error:
        if reason and re.search(reason, str(error)):
            return "refused"
        raise
    assert np.array(result.ids).tolist() == [ids for ids, _ in expected]
    scores = [np.sum(x.max(1) - np.logaddexp.reduce(x, axis=1)) for _, x in expected]
    np.testing.assert_allclose(result.scores, scores, rtol=1e-3, atol=1e-3)
    stream = generator.stream({name: x[1:2] for name, x in batch.items()}, NEW_TOKENS)
    assert [int(x[0]) for x in stream] == expected[1][0]
    generator.summary(print_fn=(lines := []).append)
    return "recomputed" if "recomputed" in "".join(lines) else "cached"


def own_cache(model, batch, expected):
    """Whether the task's `generate` gets the whole model's logits, on an unpadded prompt."""
    if not isinstance(model, hub.CausalLM):
        return "none"
    seen, side = [], side_of(model)

    class Recording(keras_hub.samplers.GreedySampler):
        def compute_probabilities(self, logits):
            seen.append(np.array(logits[0]))
            return super().compute_probabilities(logits)

    given = {name: x[:1] for name, x in batch.items() if name != "position_ids"}
    if type(model).__name__ == "RWKV7CausalLM":  # which takes the prompt's last token apart
        ids, ones = given["token_ids"], given["padding_mask"]
        given = {"token_ids": ids[:, :-1], "input_padding_mask": ones[:, :-1]}
        given |= {"predict_token_ids": ids[:, -1:], "padding_mask": ones[:, -1:]}
    growing = "predict_token_ids" if "predict_token_ids" in given else f"{side}token_ids"
    for name in (growing, f"{side}padding_mask"):
        given[name] = np.pad(given[name], ((0, 0), (0, NEW_TOKENS)))
    given[f"{side}padding_mask"] = given[f"{side}padding_mask"] > 0
    model.sampler = Recording()
    model.generate_step(keras.tree.map_structure(keras.ops.convert_to_tensor, given))
    assert np.shape(seen) == expected.shape
    return "right" if np.abs(seen - expected).max() < 1e-4 * np.abs(expected).max() else "differs"


def conversion(model, batch):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        converted = ka.convert(model)
    assert_close(logits_of(converted, batch), logits_of(model, batch), 1e-4)
    told = "".join(str(x.message) for x in caught)
    return "no" if "converted nothing" in told else "partly" if "`convert`" in told else "yes"


def maps(model, batch):
    try:
        found = ka.inspection.attention_maps(model, batch)
    except ValueError as error:
        if "must hold an attention layer" in str(error):
            return "no"
        raise
    for weights in found.values():
        assert weights.shape[:2] in ((3, 2), (3, 4))  # examples and heads
        assert 0 <= weights.min() < weights.sum(axis=-1).max() < 1 + 1e-5
    return "yes"
