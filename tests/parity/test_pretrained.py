"""`MultiHeadAttention` with real pretrained weights, against their own implementation.

Run by `make parity`, which downloads about 1.3 GB of models.
"""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import torch
import transformers
from huggingface_hub import hf_hub_download

import keras_attention as ka
from ka_examples.cli import pretrained
from ka_examples.models import gpt2
from tests.helpers import ROOT, assert_close, run_python
from tests.parity.helpers import both_paths, linear_weights, loaded, record, through_the_cache

SENTENCES = [
    "Attention keeps every input, and lets each step take its own weighted average of them.",
    "The man sleeps.",
    "A long sentence does not fit into one short vector",
]
ALTERNATING = ["full_attention", "sliding_attention"]
QWEN_S_WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}


def load(name, side="right", kind=transformers.AutoModel, **config):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = kind.from_pretrained(
        name, attn_implementation="eager", dtype=torch.float32, **config
    ).eval()
    return model, tokenizer, tokenizer(SENTENCES, padding=True, return_tensors="pt")


@both_paths
def test_bert_padding_masks(implementation, check):
    model, _, batch = load("google-bert/bert-base-uncased")
    blocks, mask = (
        [block.attention for block in model.encoder.layer],
        batch.attention_mask.numpy() > 0,
    )
    seen = record(model, [m for b in blocks for m in (b.self, b.output.dense)], **batch)
    for block in blocks:
        values = linear_weights(
            block.self.query, block.self.key, block.self.value, block.output.dense
        )
        layer = loaded(ka.MultiHeadAttention(12, 64, implementation=implementation), 768, values)
        x = seen[block.self][0]
        check(layer(x, x, value_mask=mask), seen[block.output.dense][1], mask)


def test_keras_hub_s_bert_converted_and_its_maps(check, tmp_path):
    name = "google-bert/bert-base-uncased"
    model, _, batch = load(name, hidden_act="gelu_pytorch_tanh")  # keras-hub approximates GELU
    names = {
        "token_ids": "input_ids",
        "segment_ids": "token_type_ids",
        "padding_mask": "attention_mask",
    }
    np.savez(
        tmp_path / "batch.npz", **{a: batch[b].numpy().astype("int32") for a, b in names.items()}
    )
    folder = Path(hf_hub_download(name, "model.safetensors")).parent
    command = [ROOT / ".venv-colab/bin/python", Path(__file__).with_name("hub_bert.py")]
    subprocess.run([*command, folder, tmp_path], check=True)
    original, converted = (np.load(tmp_path / f"{x}.npz") for x in ("original", "converted"))
    for output in ("sequence_output", "pooled_output"):
        print(f" {output} differs by {np.abs(converted[output] - original[output]).max():.1e}")
        assert_close(converted[output], original[output])
    with torch.no_grad():
        expected = np.stack(model(**batch, output_attentions=True).attentions)
    for maps in (original["maps"], converted["maps"]):
        check(tf.constant(maps), expected, ...)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("GPT2CausalLM", "distilbert/distilgpt2"),
        ("Backbone", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_keras_hub_s_decoders_generating_converted_and_their_maps(kind, name, check, tmp_path):
    # keras-hub does not read a Llama's epsilon from its config, and takes its own default.
    config = {"rms_norm_eps": 1e-6} if kind == "Backbone" else {}
    model, _, batch = load(name, kind=transformers.AutoModelForCausalLM, **config)
    ids, mask = (batch[x].numpy().astype("int32") for x in ("input_ids", "attention_mask"))
    np.savez(tmp_path / "batch.npz", token_ids=ids, padding_mask=mask)
    command = [ROOT / ".venv-colab/bin/python", Path(__file__).with_name("hub_decoder.py")]
    subprocess.run([*command, kind, f"hf://{name}", tmp_path], check=True)
    with torch.no_grad():
        expected = model(**batch, output_attentions=True)
    with torch.no_grad():
        for row, own, found in zip(ids, mask, np.load(tmp_path / "texts.npy"), strict=True):
            prompt = torch.tensor(row[own > 0][None]).long()
            text = model.generate(prompt, max_new_tokens=24, do_sample=False)[0, prompt.shape[1] :]
            assert found[: len(text)].tolist() == text.tolist()
    original = np.load(tmp_path / "original.npz")
    check(tf.constant(original["logits"]), expected.logits.numpy(), mask > 0)
    for side in ("original", "plain", "tiled"):
        ours, maps = np.load(tmp_path / f"{side}.npz"), np.stack(expected.attentions)
        off = np.abs(ours["logits"] - original["logits"]).max() / np.abs(original["logits"]).max()
        print(
            f" {side}: maps differ by {np.abs(ours['maps'] - maps).max():.1e}, logits by {off:.1e}"
        )
        check(tf.constant(ours["maps"]), maps, ...)
        check(tf.constant(ours["logits"]), original["logits"], ...)


@both_paths
def test_gpt2_causal_attention_and_the_cache(implementation, check):
    model, _, batch = load("distilbert/distilgpt2", side="left")
    mask = batch.attention_mask.numpy() > 0
    seen = record(model, [block.attn for block in model.h], **batch)
    tensors = {name: x.numpy() for name, x in model.state_dict().items()}
    for i, (x, expected) in enumerate(seen.values()):
        values = gpt2.attention_weights(tensors, f"h.{i}.attn")
        layer = loaded(ka.MultiHeadAttention(12, 64, implementation=implementation), 768, values)
        check(layer(x, x, value_mask=mask, use_causal_mask=True), expected, mask)
        check(through_the_cache(layer, x, mask), expected, mask)


@both_paths
def test_t5_without_scale_with_a_position_bias_and_cross_attention(implementation, check):
    model, tokenizer, batch = load("google-t5/t5-small")
    french = [
        "L'attention garde chaque entrée.",
        "L'homme dort.",
        "Une phrase trop longue pour un vecteur",
    ]
    target = tokenizer(french, padding=True, return_tensors="pt")
    source_mask, target_mask = batch.attention_mask.numpy() > 0, target.attention_mask.numpy() > 0
    encoder = [block.layer[0].SelfAttention for block in model.encoder.block]
    decoder = [block.layer[0].SelfAttention for block in model.decoder.block]
    cross = [block.layer[1].EncDecAttention for block in model.decoder.block]
    last_norm = model.encoder.final_layer_norm
    seen = record(
        model, [*encoder, *decoder, *cross, last_norm], **batch, decoder_input_ids=target.input_ids
    )

    def ours(module, bias=None):
        layer = ka.MultiHeadAttention(
            8, 64, use_bias=False, scale=False, position_bias=bias, implementation=implementation
        )
        table = [] if bias is None else bias.get_weights()
        return loaded(layer, 512, linear_weights(module.q, module.k, module.v, module.o) + table)

    for stack, mask in ((encoder, source_mask), (decoder, target_mask)):
        shared = ka.RelativeBias(8, bidirectional=stack is encoder)
        shared.set_weights([stack[0].relative_attention_bias.weight.detach().numpy()])
        at = np.arange(300, dtype="int32")  # past `max_distance`
        theirs = stack[0].compute_bias(300, 300).detach()
        np.testing.assert_array_equal(shared(at[None, None, :, None], at[None, None, None]), theirs)
        for module in stack:
            (x, expected), layer = seen[module], ours(module, shared)
            check(layer(x, x, value_mask=mask, use_causal_mask=stack is decoder), expected, mask)
            if stack is decoder:
                check(through_the_cache(layer, x, mask), expected, mask)
    for module in cross:
        x, expected = seen[module]
        check(ours(module)(x, seen[last_norm][1], value_mask=source_mask), expected, target_mask)


@both_paths
def test_smollm_grouped_heads_and_rotary_positions(implementation, check):
    model, _, batch = load("HuggingFaceTB/SmolLM2-135M-Instruct", side="left")
    mask = batch.attention_mask.numpy() > 0
    seen = record(model, [block.self_attn for block in model.layers], **batch)
    for module, (x, expected) in seen.items():
        layer = ka.MultiHeadAttention(
            9,
            64,
            use_bias=False,
            num_key_value_heads=3,
            rotary_base=100_000.0,
            implementation=implementation,
        )
        loaded(
            layer, 576, linear_weights(module.q_proj, module.k_proj, module.v_proj, module.o_proj)
        )
        check(layer(x, x, value_mask=mask, use_causal_mask=True), expected, mask)
        check(through_the_cache(layer, x, mask), expected, mask)


def test_generate_continues_as_the_original_does_token_for_token():
    name = "distilbert/distilgpt2"
    original, tokenizer, batch = load(name, side="left", kind=transformers.AutoModelForCausalLM)
    expected = original.generate(**batch, max_new_tokens=40, do_sample=False).numpy()
    model = gpt2.build(original.config)
    gpt2.load_weights(model, {name: x.numpy() for name, x in original.state_dict().items()})
    ids = np.where(batch.attention_mask, batch.input_ids, -1)
    result = ka.Generator(model, tokenizer.eos_token_id, pad_id=-1)(ids, 40)
    np.testing.assert_array_equal(result.ids, expected[:, ids.shape[1] :])

    texts = "".join(tokenizer.decode(row, skip_special_tokens=True) + "\n" for row in expected)
    folder = hf_hub_download(name, "config.json").removesuffix("config.json")
    for source in (name, folder):
        assert (
            run_python(ROOT / "examples/generate.py", "--model", source, *SENTENCES).stdout == texts
        )


def saved_and_loaded(original, folder):
    original.save_pretrained(folder)
    shutil.copy(hf_hub_download("distilbert/distilgpt2", "tokenizer.json"), folder)
    return pretrained.load(str(folder)).model


@pytest.mark.parametrize(
    "setting",
    [
        {"tie_word_embeddings": False},
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"reorder_and_upcast_attn": True},
        {"add_cross_attention": True},
        {"n_inner": 24, "layer_norm_epsilon": 0.1},
        *({"activation_function": name} for name in gpt2.ACTIVATIONS),
    ],
    ids=str,
)
def test_every_setting_of_gpt2(setting, check, tmp_path):
    sizes = {"vocab_size": 50, "n_embd": 16, "n_head": 2, "n_layer": 3, "initializer_range": 0.3}
    original = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **setting)).eval()
    model = saved_and_loaded(original, tmp_path)
    ids, real = np.array([[7, 3, 9, 1, 4]]), np.ones((1, 5), bool)
    check(model(ids), original(torch.tensor(ids)).logits.detach().numpy(), real)


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("Llama", {"num_key_value_heads": 1, "head_dim": 6, "tie_word_embeddings": True}),
        ("Llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
        ("Llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}}),
        ("Mistral", {"num_key_value_heads": 2, "sliding_window": 3}),
        ("Mistral", {"num_key_value_heads": 2, "sliding_window": 3, "layer_types": ALTERNATING}),
        ("Mistral", {"num_key_value_heads": 2, "attention_bias": True, "sliding_window": None}),
        ("Llama", {"sliding_window": 3}),
        ("Qwen2", {"num_key_value_heads": 1}),
        ("Qwen2", {"num_key_value_heads": 1, **QWEN_S_WINDOW}),
    ],
    ids=str,
)
def test_the_settings_of_llama_type_models(family, setting, check, tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = getattr(transformers, f"{family}Config")(num_attention_heads=2, **sizes, **setting)
    original = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    for weight in original.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    model = saved_and_loaded(original, tmp_path)
    original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    ids, real = np.array([[7, 3, 9, 1, 4, 8]]), np.ones((1, 6), bool)
    check(model(ids), original(torch.tensor(ids)).logits.detach().numpy(), real)


def test_generate_obeys_a_generation_config_as_transformers_does(tmp_path):
    original, tokenizer, _ = load("distilbert/distilgpt2", kind=transformers.AutoModelForCausalLM)
    rules = {"repetition_penalty": 1.2, "no_repeat_ngram_size": 2, "min_new_tokens": 6}
    ends, banned = tokenizer.encode(".\n"), tokenizer.encode(" the a")
    original.generation_config.update(**rules, eos_token_id=ends, suppress_tokens=banned)
    for part in (original, tokenizer):
        part.save_pretrained(tmp_path)
    prompts = [tokenizer(x, return_tensors="pt") for x in SENTENCES]
    texts = [original.generate(**x, max_new_tokens=40)[0] for x in prompts]
    assert all(text[-1] in ends for text in texts)
    said = run_python(ROOT / "examples/generate.py", "--model", tmp_path, *SENTENCES).stdout
    assert said == "".join(tokenizer.decode(text) + "\n" for text in texts)


def test_the_chat_answers_three_turns_as_transformers_does():
    model, tokenizer, _ = load(
        "HuggingFaceTB/SmolLM2-135M-Instruct", kind=transformers.AutoModelForCausalLM
    )
    questions = ["Name three colours.", "Now say them in French.", "Write a line about the first."]
    messages, expected = [], ""
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        text = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0]
        answer = tokenizer.decode(text[prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
        expected += answer + "\n"
    said = run_python(ROOT / "examples/chat.py", "--max-new-tokens=40", input="\n".join(questions))
    assert said.stdout == expected


def test_the_manual_s_code_for_keras_hub(tmp_path):
    """It is fenced as `py`, since the main environment, which runs the rest, has no keras-hub."""
    page = (ROOT / "docs/migration.md").read_text("utf-8")
    (code,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    subprocess.run([ROOT / ".venv-colab/bin/python", "-c", code], cwd=tmp_path, check=True)
