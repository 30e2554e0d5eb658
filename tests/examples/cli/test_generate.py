"""generate.py and chat.py, on tiny models in a folder, with the installed tokenizers."""

import io
import json
import signal
import string

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.helpers import normal, script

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


def test_the_script_continues_each_prompt(folder, monkeypatch, capsys):
    flags = [f"--model={folder}", "--max-new-tokens=4"]
    monkeypatch.setattr("sys.argv", ["generate.py", *flags, "a black", "x", ""])
    script("generate").main()
    assert capsys.readouterr().out.splitlines() == ["a blacklmno", "xyz ", "abcd"]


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


TEMPLATE = (
    "{% for x in messages %}{{ x.role[0] }} {{ x.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}v{% endif %}"
)


@pytest.fixture
def chat_folder(tmp_path):
    """A Llama in two bfloat16 files. After v it writes w, x, y, the two bytes of é, and the end."""
    symbols = [*SYMBOLS[:25], "Ã", "©", "Ġ", SYMBOLS[END]]
    end, words = len(symbols) - 1, np.eye(len(symbols), WIDTH)
    follows = np.arange(len(symbols)) + 1 + (np.arange(len(symbols)) == symbols.index("©"))
    tensors = {"model.embed_tokens.weight": words, "model.norm.weight": np.ones(WIDTH)}
    for name in ("input_layernorm", "post_attention_layernorm"):
        tensors[f"model.layers.0.{name}.weight"] = np.ones(WIDTH)
    for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj.weight"] = 0.01 * normal(WIDTH, WIDTH)
    head = {"lm_head.weight": (follows == np.arange(len(symbols))[:, None]) @ words}
    files = {"a.safetensors": tensors, "b.safetensors": head}
    for name, part in files.items():
        save_file({k: x.astype("bfloat16") for k, x in part.items()}, tmp_path / name)

    config = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": len(symbols)}
    vocabulary = {**TOKENIZER["model"], "vocab": {x: i for i, x in enumerate(symbols)}}
    added = [TOKENIZER["added_tokens"][0] | {"id": end}]
    for name, content in {
        "config.json": config | {"eos_token_id": [end]},
        "tokenizer.json": TOKENIZER | {"model": vocabulary, "added_tokens": added},
        "tokenizer_config.json": {"chat_template": TEMPLATE, "eos_token": symbols[end]},
        "model.safetensors.index.json": {"weight_map": {k: n for n in files for k in files[n]}},
    }.items():
        (tmp_path / name).write_text(json.dumps(content))
    return tmp_path


def test_a_chat_streams_whole_characters_stops_on_ctrl_c_and_drops_old_turns(
    chat_folder, monkeypatch, capsys
):
    def printing(text="", **options):
        pieces.append(text)
        if pieces.count("x") == 2 and text == "x":
            signal.raise_signal(signal.SIGINT)
        print(text, **options)

    pieces, lines = [], ["hi", "", "again", "a" * 50, "and once more", "ok"]
    monkeypatch.setattr(script("chat"), "print", printing, raising=False)
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    flags = [f"--model={chat_folder}", "--context=48", "--max-new-tokens=8"]
    monkeypatch.setattr("sys.argv", ["chat.py", *flags])
    script("chat").main()
    answers, said = capsys.readouterr()
    assert answers.splitlines() == ["wxyé", "wx", "wxyé", "wxyé"]
    assert "é" in pieces
    notes = [line for line in said.splitlines() if line.startswith("[")]
    assert notes[0] == "[Stopped.]"
    assert "a prompt of 54 tokens, and there is room for 40" in notes[1]
    assert notes[2:] == ["[The context is full, so the oldest exchange was dropped.]"] * 2


def test_a_model_without_a_chat_template_is_refused(folder, monkeypatch):
    (folder / "tokenizer_config.json").write_text("{}")
    monkeypatch.setattr("sys.argv", ["chat.py", f"--model={folder}"])
    with pytest.raises(SystemExit, match="has no chat template"):
        script("chat").main()
