"""GPT-2's wiring with random weights. `make parity` checks it with real ones."""

import numpy as np
from transformers import GPT2Config

import keras_attention as ka
from ka_examples.models import gpt2
from tests.generation.models import assert_same, by_definition
from tests.helpers import assert_close, normal, randomize

SIZES = {"n_embd": 8, "n_head": 2, "n_positions": 16, "vocab_size": 50}


def test_generation_is_cached_and_equals_recomputing_each_prompt_alone(capsys):
    model = randomize(gpt2.build(GPT2Config(**SIZES, n_layer=2)))
    ids = np.array([[7, 8, 9], [0, 0, 5]])
    generator = ka.Generator(model, 49, pad_id=0)
    assert_same(generator(ids, 4), by_definition(model, ids, None, 4, 49))
    generator.summary()
    assert capsys.readouterr().out.count("from a cache") == 2


def test_an_untied_model_reads_its_output_matrix():
    config = GPT2Config(**SIZES, n_layer=0, tie_word_embeddings=False)
    shapes = {"wte.weight": (50, 8), "wpe.weight": (16, 8), "lm_head.weight": (50, 8)}
    tensors = {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    tensors |= {"ln_f.weight": np.ones(8), "ln_f.bias": np.zeros(8)}
    gpt2.load_weights(model := gpt2.build(config), tensors)
    x = tensors["wte.weight"][7] + tensors["wpe.weight"][0]
    logits = model(np.array([[7]]))[0, 0]
    assert_close(logits, tensors["lm_head.weight"] @ (x - x.mean()) / x.std(), 1e-4)
