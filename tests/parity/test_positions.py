"""Position biases, rotary settings and the rolling cache, against small models of transformers."""

import numpy as np
import pytest
import torch
import transformers

import keras_attention as ka
from tests.parity.helpers import both_paths, linear_weights, loaded, record, through_the_cache

LENGTH, WIDTH, HEADS, HEAD = 300, 96, 6, 16  # more than one tile
REAL = np.ones((2, LENGTH), bool)
SIZES = {"vocab_size": 50, "initializer_range": 0.15, "num_hidden_layers": 1}
SIZES |= {"hidden_size": WIDTH, "num_attention_heads": HEADS}
TRAINED = {"original_max_position_embeddings": 128}


def run(config, *paths):
    """The modules at `paths` in a random model, each with its input and its output."""
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    modules = [model.get_submodule(path) for path in paths]
    seen = record(model, modules, input_ids=torch.randint(50, REAL.shape))
    return [(module, *seen[module]) for module in modules]


def compare(check, values, x, expected, **options):
    layer = loaded(ka.MultiHeadAttention(HEADS, HEAD, **options), WIDTH, values)
    check(layer(x, x, use_causal_mask=True), expected, REAL)
    check(through_the_cache(layer, x, REAL), expected, REAL)
    return layer


def fused_weights(module):
    """From one projection that gives each head's query, key and value in turn."""
    kernel, bias, *output = linear_weights(module.query_key_value, module.dense)
    kernel, bias = kernel.reshape(WIDTH, HEADS, 3, HEAD), bias.reshape(HEADS, 3, HEAD)
    return [x[..., i, :] for i in range(3) for x in (kernel, bias)] + output


def separate_weights(module, output="o_proj"):
    return linear_weights(module.q_proj, module.k_proj, module.v_proj, getattr(module, output))


@both_paths
def test_bloom_s_alibi_with_six_heads(implementation, check):
    paths = "h.0.self_attention", "h.0.self_attention.dense"  # the first adds a residual
    (module, x, _), (_, _, expected) = run(transformers.BloomConfig(**SIZES), *paths)
    options = {"position_bias": ka.ALiBi(HEADS), "implementation": implementation}
    compare(check, fused_weights(module), x, expected, **options)


@both_paths
def test_gpt_neox_s_partial_rotary(implementation, check):
    config = transformers.GPTNeoXConfig(**SIZES, intermediate_size=8, rotary_pct=0.25)
    [(module, *data)] = run(config, "layers.0.attention")
    for rotary in (ka.Rotary(width=4), ka.Rotary(scaling=config.rope_parameters)):
        compare(check, fused_weights(module), *data, rotary=rotary, implementation=implementation)


@both_paths
def test_gpt_j_s_interleaved_rotary(implementation, check):
    [(module, *data)] = run(transformers.GPTJConfig(**SIZES, rotary_dim=8), "h.0.attn")
    options = {"use_bias": False, "implementation": implementation}
    rotary = ka.Rotary(width=8, interleaved=True)
    compare(check, separate_weights(module, "out_proj"), *data, rotary=rotary, **options)


@both_paths
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear"},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 8.0, **TRAINED},
        {"rope_type": "yarn", **TRAINED},
        {"rope_type": "yarn", "beta_fast": 8, "beta_slow": 2, "truncate": False, **TRAINED},
        {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.5, **TRAINED},
        {"rope_type": "yarn", "attention_factor": 0.8, **TRAINED},
    ],
    ids=["linear", "llama3", "yarn", "yarn betas", "yarn mscale", "yarn attention_factor"],
)
def test_llama_s_scalings(scaling, implementation, check):
    config = transformers.LlamaConfig(
        **SIZES,
        intermediate_size=8,
        num_key_value_heads=2,
        max_position_embeddings=512,
        rope_parameters={"rope_theta": 500.0, "factor": 4.0, **scaling},
    )
    [(module, *data)] = run(config, "layers.0.self_attn")
    options = {"use_bias": False, "num_key_value_heads": 2, "implementation": implementation}
    rotary = ka.Rotary(scaling=config.rope_parameters)
    compare(check, separate_weights(module), *data, rotary=rotary, **options)


@both_paths
def test_mistral_past_its_window_through_the_rolling_cache(implementation, check):
    shared = {"num_key_value_heads": 3, "sliding_window": 20}
    config = transformers.MistralConfig(**SIZES, **shared, intermediate_size=8)
    [(module, x, expected)] = run(config, "layers.0.self_attn")
    options = {"use_bias": False, "rotary_base": 10_000.0, "implementation": implementation}
    layer = compare(check, separate_weights(module), x, expected, **shared, **options)
    cache = layer.init_cache(2, 20)
    for part in np.split(np.arange(LENGTH), [50, *range(51, 100), 107]):
        output, cache = layer.step(x[:, part], cache)
        check(output, expected[:, part], REAL[:, part])
