"""Linear and latent attention, sinks and positions on a grid, against models of transformers.

The weights are mapped by the functions that the manual shows.
"""

import numpy as np
import pytest
import tensorflow as tf
import torch
import transformers as hf
from keras import ops

import keras_attention as ka
from tests.helpers import ROOT, run_page
from tests.parity.helpers import both_paths, linear_weights, loaded, record, through_the_cache

LENGTH, WIDTH, HEADS = 300, 48, 4  # more than one tile, and no whole number of chunks
REAL = np.ones((2, LENGTH), bool)
SIZES = {"vocab_size": 50, "initializer_range": 0.15, "num_hidden_layers": 1, "hidden_size": WIDTH}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ATTENTION = {"num_attention_heads": HEADS, "intermediate_size": 8}
PARTS = (slice(0, 100), slice(100, 101), slice(101, 102), slice(102, None))


@pytest.fixture(scope="module")
def manual():
    return run_page(ROOT / "docs/migration.md")


def run(config, path, **inputs):
    """A module of a random model, its weights by name, its input and its output."""
    torch.manual_seed(0)
    model = hf.AutoModel.from_config(config, attn_implementation="eager").eval()
    module = model.get_submodule(path)
    for name, weight in module.named_parameters():
        # A fresh layer forgets within a few tokens, which would hide what passes between chunks.
        # Its gains of 1 and its biases of 0 would hide mistakes too.
        if name.endswith("A_log"):
            torch.nn.init.normal_(weight, -4, 0.5)
        elif weight.ndim == 1:
            torch.nn.init.normal_(weight, 0.5, 0.5)
    seen = record(model, [module], input_ids=torch.randint(3, 50, REAL.shape), **inputs)
    return module, {name: x.numpy() for name, x in module.state_dict().items()}, *seen[module]


def compare(check, layer, x, expected):
    check(layer(x, x, use_causal_mask=True), expected, REAL)
    check(through_the_cache(layer, x, REAL), expected, REAL)


def test_qwen_3_5_s_gated_delta_net(manual, check):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": HEADS}
    widths = {"linear_key_head_dim": 64, "linear_value_head_dim": 12}
    kinds = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    config = hf.Qwen3_5TextConfig(
        **SIZES | kinds, **ATTENTION, **heads, **widths, num_key_value_heads=2
    )
    module, state, x, expected = run(config, "layers.0.linear_attn")
    assert type(module).__name__ == "Qwen3_5GatedDeltaNet"
    layer = manual["from_qwen"](state, config)
    check(layer(x), expected, REAL)
    check(through_the_cache(layer, x, REAL), expected, REAL)


@both_paths
@pytest.mark.parametrize("form", ["a query latent", "none, and pairs by halves", "yarn"])
def test_deepseek_v3_s_latent_attention(form, implementation, manual, check):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    yarn |= {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    config = hf.DeepseekV3Config(
        **SIZES,
        **ATTENTION,
        num_key_value_heads=HEADS,
        kv_lora_rank=20,
        q_lora_rank=None if form.startswith("none") else 14,
        rope_interleave=not form.startswith("none"),
        qk_nope_head_dim=10,
        qk_rope_head_dim=8,
        v_head_dim=12,
        max_position_embeddings=512,
        rope_parameters=yarn if form == "yarn" else None,
    )
    module, state, *data = run(config, "layers.0.self_attn")
    layer = manual["from_deepseek"](state, config, module.scaling)
    layer.implementation = implementation
    compare(check, layer, *data)


@both_paths
@pytest.mark.parametrize("kind", ["full_attention", "sliding_attention"])
def test_gpt_oss_s_sinks(kind, implementation, manual, check):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1}
    shape = {"head_dim": 16, "num_key_value_heads": 2, "sliding_window": 20}
    config = hf.GptOssConfig(**SIZES, **ATTENTION, **experts, **shape, layer_types=[kind])
    module, state, *data = run(config, "layers.0.self_attn")
    layer = manual["from_gpt_oss"](state, config, module.sliding_window)
    layer.implementation = implementation
    compare(check, layer, *data)


@both_paths
def test_qwen2_vl_s_rotary_positions(implementation, check):
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [1, 2, 3]}
    config = hf.Qwen2VLTextConfig(**SIZES, **ATTENTION, num_key_value_heads=2, rope_parameters=rope)
    # Text, then a video of 2 × 12 × 12 patches, then text again.
    text, video = np.arange(6)[:, None] + [0, 0, 0], np.indices((2, 12, 12)).reshape(3, -1).T
    at = np.concatenate([text, 6 + video, 18 + text])
    at = np.stack([at, at + np.array([5, 0, 9])])
    module, _, x, expected = run(
        config, "layers.0.self_attn", position_ids=torch.tensor(at).permute(2, 0, 1)
    )
    values = linear_weights(module.q_proj, module.k_proj, module.v_proj, module.o_proj)
    for rotary in (ka.Rotary(50.0, sections=(1, 2, 3)), ka.Rotary(scaling=config.rope_parameters)):
        layer = ka.MultiHeadAttention(
            HEADS, 12, num_key_value_heads=2, rotary=rotary, implementation=implementation
        )
        loaded(layer, WIDTH, [*values, np.zeros(WIDTH)])
        check(layer(x, x, use_causal_mask=True, positions=at), expected, REAL)
        cache = layer.init_cache(2, LENGTH)
        for part in PARTS:
            output, cache = layer.step(x[:, part], cache, positions=at[:, part])
            check(output, expected[:, part], REAL[:, part])


def convolved(module, x):
    return torch.nn.functional.silu(module.conv1d(x.mT)[..., :LENGTH]).mT


def whole_and_by_steps(recurrence, *terms):
    """`recurrence(*terms, state)` returns the output and the state."""
    terms, state, outputs = [x.numpy() for x in terms], None, []
    for part in PARTS:
        output, state = recurrence(*(x[:, part] for x in terms), state)
        outputs.append(output)
    both = recurrence(*terms, None)[0], ops.concatenate(outputs, axis=1)
    return [torch.tensor(x.numpy()) for x in both]


@torch.no_grad()
def test_mamba_2_through_the_function(manual, check):
    sizes = {"num_heads": 8, "head_dim": 12, "state_size": 10, "n_groups": 2, "chunk_size": 32}
    module, state, x, expected = run(hf.Mamba2Config(**SIZES, **sizes), "layers.0.mixer")
    gate, rest, dt = module.in_proj(torch.tensor(x)).split([96, 96 + 40, 8], dim=-1)
    values, keys, queries = convolved(module, rest).split([96, 20, 20], dim=-1)
    values, keys, queries = (
        y.unflatten(-1, (n, -1)) for y, n in ((values, 8), (keys, 2), (queries, 2))
    )
    dt = torch.nn.functional.softplus(dt + module.dt_bias)

    def recurrence(*terms):
        return manual["mamba_2"](*terms[:4], state["A_log"], state["D"], terms[4])

    for mixed in whole_and_by_steps(recurrence, values, keys, queries, dt):
        output = module.out_proj(module.norm(mixed.flatten(2), gate))
        check(tf.constant(output.numpy()), expected, REAL)


@torch.no_grad()
def test_kimi_s_delta_attention_through_the_function(manual, check):
    kinds = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    config = hf.KimiLinearConfig(
        **SIZES | kinds,
        **ATTENTION,
        num_key_value_heads=HEADS,
        linear_num_heads=HEADS,
        linear_head_dim=64,
        mlp_layer_types=["dense"] * 2,
    )
    module, _, x, expected = run(config, "layers.0.self_attn")
    assert type(module).__name__ == "KimiLinearDeltaAttention"
    x = torch.tensor(x)
    joined = torch.cat([module.q_proj(x), module.k_proj(x), module.v_proj(x)], dim=-1)
    heads = convolved(module, joined).unflatten(-1, (3, HEADS, -1)).unbind(2)
    gate = module.g_b_proj(module.g_a_proj(x)).unflatten(-1, (HEADS, -1))
    terms = *heads, module.forget_gate(x), module.b_proj(x).sigmoid()
    for mixed in whole_and_by_steps(manual["kimi"], *terms):
        output = module.o_proj(module.o_norm(mixed, gate).flatten(2))
        check(tf.constant(output.numpy()), expected, REAL)
