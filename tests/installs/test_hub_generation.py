"""`Generator` on keras-hub's models as they are, against the whole model for each token."""

import warnings

import keras
import keras_hub
import numpy as np
import pytest

import keras_attention as ka
from tests.generation.models import AGAIN, assert_same, summary
from tests.helpers import assert_close
from tests.installs.families import (
    FAMILIES,
    GROUPED_HEADS,
    HEADS,
    family,
    hub,
    padded_batch,
    the_manual_s_table,
)

pytestmark = pytest.mark.filterwarnings("ignore:Layer .*T5MultiHeadAttention.* was passed an input")


def logits_of(model, batch):
    output = model(batch)
    if not isinstance(model, hub.Backbone):
        return output
    hidden = output["decoder_sequence_output"] if isinstance(output, dict) else output
    hidden *= hidden.shape[-1] ** -0.5 if isinstance(model, hub.T5Backbone) else 1
    return model.token_embedding(hidden, reverse=True)


def by_definition(model, batch, count):
    """Each row's text is padded on the right, which no causal model reads."""
    side = "decoder_" * ("decoder_token_ids" in batch)
    ids, lengths = (
        np.pad(batch[f"{side}token_ids"], ((0, 0), (0, count))),
        batch[f"{side}padding_mask"].sum(1),
    )
    rows, scores = np.arange(len(ids)), np.zeros(len(ids))
    for at in lengths + np.arange(count)[:, None]:
        mask = (np.arange(ids.shape[1]) < at[:, None]).astype("int32")
        given = {**batch, f"{side}token_ids": ids, f"{side}padding_mask": mask}
        logits = logits_of(model, given).numpy()[rows, at - 1]
        ids[rows, at] = logits.argmax(1)
        scores += logits.max(1) - np.logaddexp.reduce(logits, axis=1)
    return [(x[n : n + count].tolist(), y) for x, n, y in zip(ids, lengths, scores, strict=True)]


def check(model, is_cached=True):
    batch, generator = padded_batch(model), ka.Generator(model, None)
    assert_same(generator(batch, 7), by_definition(model, batch, 7))
    ways, ran_again = summary(generator)
    assert not ran_again
    assert (AGAIN not in ways.values()) == is_cached
    return generator, ways


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_does_what_the_manual_s_table_says(name):
    assert the_manual_s_table().keys() == FAMILIES.keys()
    model, (generates, converts, has_maps) = FAMILIES[name](), the_manual_s_table()[name]
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        ka.convert(model)
    assert converts == ("no" if any("`convert`" in str(x.message) for x in told) else "yes")
    assert has_maps == ("yes" if ka.inspection.attention_maps(model, padded_batch(model)) else "no")
    _, ways = check(model, is_cached={"cached": True, "recomputed": False}[generates])
    encoder = [way for layer, way in ways.items() if layer.startswith("transformer_encoder_layer")]
    assert encoder == ["computed once"] * 2 * (name in ("BART", "Whisper", "T5"))


OTHERS = {
    "a backbone": family(hub.LlamaBackbone, **GROUPED_HEADS),
    "converted GPT-2": lambda: ka.convert(FAMILIES["GPT-2"]()),
    "converted Mistral": lambda: ka.convert(FAMILIES["Mistral"]()),
    "Qwen with a window": lambda: FAMILIES["Qwen"](
        use_sliding_window_attention=True, sliding_window_size=4
    ),
    "BLOOM": family(hub.BloomBackbone, **HEADS),
    "Falcon": lambda: family(hub.FalconBackbone, num_attention_heads=4)(),
    "OPT": family(hub.OPTBackbone, hub.OPTCausalLM, **HEADS, max_sequence_length=32),
}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.sweep(every=3)
def test_others_that_follow_the_conventions_are_cached_too(name):
    check(OTHERS[name]())


def test_a_subclass_that_the_block_s_cache_would_get_wrong_is_recomputed(monkeypatch):
    block = keras_hub.src.models.llama.llama_decoder.LlamaTransformerDecoder

    class Summing(block):
        def call(self, decoder_sequence, decoder_padding_mask=None, **kwargs):
            x = keras.ops.cumsum(decoder_sequence, axis=1) / 3
            return super().call(x, decoder_padding_mask, **kwargs)

    monkeypatch.setattr(keras_hub.src.models.llama.llama_backbone, block.__name__, Summing)
    check(FAMILIES["Llama"](), is_cached=False)


def test_a_conversation_and_a_stepper_on_a_block_s_own_cache():
    model = FAMILIES["Mistral"]()
    generator, kept = ka.Generator(model, None, pad_id=-1), ka.PromptCache(32)
    for prompt in ([1, 5, 3, 8, 2, 9, 4], [1, 5, 3, 8, 2, 7, 7, 6]):
        batch = {"token_ids": np.array([prompt]), "padding_mask": np.ones((1, len(prompt)), int)}
        assert_same(generator([prompt], 4, prompt_cache=kept), by_definition(model, batch, 4))
    assert kept.reused == 5

    batch, stepper = padded_batch(model), ka.Stepper(model)
    ids, real = batch["token_ids"][:, ::-1], batch["padding_mask"][:, ::-1] > 0
    first, cache = stepper.step(ids[:, :4], stepper.init_cache(3, 6), real[:, :4])
    found = np.hstack([first, stepper.step(ids[:, 4:], cache, real[:, 4:])[0]])
    assert_close(found[real], model({"token_ids": ids, "padding_mask": real}).numpy()[real], 1e-4)
    assert AGAIN not in summary(stepper)[0].values()
