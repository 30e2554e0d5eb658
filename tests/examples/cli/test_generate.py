"""generate.py, on a tiny GPT-2 in a folder, with whichever version of tokenizers is installed."""

import json
import string

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.helpers import ROOT, normal, run_python, script

SYMBOLS = [*string.ascii_lowercase, "Ġ", "<|endoftext|>"]  # Ġ is GPT-2's space
END, WIDTH, POSITIONS = len(SYMBOLS) - 1, 32, 16
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
TOKENIZER = {
    "version": "1.0",
    # The script must ignore these two, or it would cut long prompts and pad short ones.
    "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
    "padding": {
        "strategy": {"Fixed": 8},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "a",
    },
    "added_tokens": [
        {"id": END, "content": SYMBOLS[END], "special": True}
        | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    ],
    "pre_tokenizer": BYTES,
    "decoder": BYTES,
    "model": {"type": "BPE", "vocab": {x: i for i, x in enumerate(SYMBOLS)}, "merges": []},
}


@pytest.fixture
def folder(tmp_path):
    """A model that recites the alphabet. After z comes a space, then the end, and then a."""
    words = np.eye(len(SYMBOLS), WIDTH)
    tensors = {
        "wte.weight": words,
        "wpe.weight": np.zeros((POSITIONS, WIDTH)),
        "lm_head.weight": np.roll(words, 1, axis=0),
    }
    for name in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        tensors |= {f"{name}.weight": np.ones(WIDTH), f"{name}.bias": np.zeros(WIDTH)}
    sizes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for name, (inputs, outputs) in sizes.items():  # too small to change the next letter
        tensors[f"h.0.{name}.weight"] = 0.01 * normal(inputs * WIDTH, outputs * WIDTH)
        tensors[f"h.0.{name}.bias"] = np.zeros(outputs * WIDTH)
    save_file({k: x.astype("float32") for k, x in tensors.items()}, tmp_path / "model.safetensors")

    config = {"model_type": "gpt2", "n_embd": WIDTH, "n_head": 2, "n_layer": 1}
    config |= {"n_positions": POSITIONS, "vocab_size": len(SYMBOLS), "eos_token_id": END}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return tmp_path


@pytest.mark.processes
def test_the_script_continues_each_prompt(folder):
    flags = ["--model", folder, "--max-new-tokens=4"]
    result = run_python(ROOT / "examples/generate.py", *flags, "a black", "x", "")
    assert result.stdout.splitlines() == ["a blacklmno", "xyz ", "abcd"]


def test_refusals(folder, monkeypatch):
    def assert_refused(message):
        with pytest.raises(SystemExit, match=message):
            script("generate").main()

    monkeypatch.setattr("sys.argv", ["generate.py", f"--model={folder}", "hello"])
    assert_refused("16 positions, too few for a prompt of 5 tokens and 40 more")
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER | {"decoder": {"type": "Other"}}))
    assert_refused(r"Cannot read .*tokenizer\.json")
    (folder / "tokenizer.json").unlink()
    assert_refused(r"lacks tokenizer\.json")
