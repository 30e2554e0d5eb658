"""`Generator`'s options against transformers' logits processors, and against its `generate`."""

import numpy as np
import pytest
import torch
import transformers as hf

import keras_attention as ka
from ka_examples.models import gpt2
from keras_attention._search.common import Stopping
from keras_attention._search.rules import TextRules
from keras_attention._search.sampling import Sampling
from tests.helpers import assert_close, normal

LOGITS = 3 * normal(40, 12)
TOKENS = np.random.default_rng(0).integers(4, size=(40, 15), dtype="int32")


def processed(processors, length):
    ids = torch.tensor(TOKENS[:, :length]).long()
    return hf.LogitsProcessorList(processors)(ids, torch.tensor(LOGITS)).numpy()


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("length", [2, 4, 5, 15])
def test_the_rules(size, length):
    theirs = [
        hf.RepetitionPenaltyLogitsProcessor(1.3),
        hf.NoRepeatNGramLogitsProcessor(size),
        hf.MinNewTokensLengthLogitsProcessor(2, 3, [7, 8]),
        hf.SuppressTokensLogitsProcessor([9]),
    ]
    last, goal = np.full(40, length - 1, "int32"), Stopping.read([7, 8], 20)
    found = TextRules.read(1.3, size, 3, [9])(LOGITS, TOKENS, last, length - 2, goal)
    assert_close(found, processed(theirs, length))


@pytest.mark.parametrize("min_p", [0.0, 0.2])
@pytest.mark.parametrize(("top_k", "top_p"), [(3, 1.0), (50, 0.8), (5, 0.6), (12, 0.01)])
def test_what_may_be_sampled(top_k, top_p, min_p):
    theirs = [
        hf.TemperatureLogitsWarper(1.5),
        hf.TopKLogitsWarper(top_k),
        hf.TopPLogitsWarper(top_p),
        hf.MinPLogitsWarper(min_p),
    ]
    assert_close(Sampling.read(1.5, top_k, top_p, min_p).narrow(LOGITS), processed(theirs, 1))


@pytest.mark.parametrize("beams", [1, 3])
def test_whole_texts(beams):
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "n_embd": 16, "n_head": 2, "n_layer": 2, "eos_token_id": 19}
    original = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, initializer_range=0.3)).eval()
    model = gpt2.build(original.config)
    gpt2.load_weights(model, {name: x.numpy() for name, x in original.state_dict().items()})
    options = {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "min_new_tokens": 12}
    prompts = TOKENS[:4, :3] + 1
    expected = original.generate(
        torch.tensor(prompts).long(),
        max_new_tokens=12,
        num_beams=beams,
        suppress_tokens=[5],
        **options,
    )
    generator = ka.Generator(model, 19, pad_id=None, beam_size=beams, suppress_ids=[5], **options)
    np.testing.assert_array_equal(generator(prompts, 12).ids, expected[:, 3:])
    generator.summary(print_fn=(lines := []).append)
    assert "failed" not in lines[0]
