"""generate.py and chat.py, on tiny models in a folder."""

import argparse
import io
import json
import signal
import string
import tomllib

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

from ka_examples.cli import pretrained, search
from ka_examples.serving.conversation import Conversation
from tests.helpers import ROOT, normal, script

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


def change(path, **settings):
    saved = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(saved | settings))


@pytest.fixture
def generate(monkeypatch, capsys):
    def run(source, *arguments):
        monkeypatch.setattr("sys.argv", ["generate.py", f"--model={source}", *arguments])
        script("generate").main()
        return capsys.readouterr().out.splitlines()

    return run


def test_the_script_continues_each_prompt_up_to_any_end_of_generation_config(folder, generate):
    ends, start = [SYMBOLS.index("r"), END], SYMBOLS.index("f")
    change(folder / "generation_config.json", eos_token_id=ends, bos_token_id=start)
    found = generate(folder, "--max-new-tokens=4", "a black", "x", "p", "")
    assert found == ["a blacklmno", "xyz ", "pqr", "fghij"]


@pytest.mark.parametrize(("saved", "expected"), [(None, []), (7, [7]), ([7, 8], [7, 8])])
def test_without_that_file_the_ends_are_those_of_the_config(saved, expected, chat_folder):
    (chat_folder / "generation_config.json").unlink()
    change(chat_folder / "config.json", eos_token_id=saved)
    assert search.end_ids(pretrained.read_settings(chat_folder)) == expected


SAMPLES = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.1}


@pytest.mark.parametrize(
    ("saved", "flags", "expected"),
    [
        ({"num_beams": 1, "min_length": 0, "max_length": 9, "token_healing": False}, "", {}),
        ({"top_k": 5, "suppress_tokens": [3]}, "", {"suppress_ids": [3]}),
        ({"do_sample": True, "top_k": 0, "min_p": 0.1}, "", {"temperature": 1, "min_p": 0.1}),
        ({}, "--temperature=2", {"temperature": 2}),
        (SAMPLES, "--temperature=0", {"temperature": 0, "repetition_penalty": 1.1}),
        (
            SAMPLES,
            "--top-p=0.5 --repetition-penalty=1",
            {"temperature": 0.7, "top_k": 50, "top_p": 0.5, "repetition_penalty": 1},
        ),
    ],
)
def test_the_model_s_settings_hold_where_no_flag_is_given(saved, flags, expected, tmp_path):
    change(tmp_path / "generation_config.json", **saved)
    search.add_flags(parser := argparse.ArgumentParser(), new_tokens=1)
    found = search.options(pretrained.read_settings(tmp_path), parser.parse_args(flags.split()))
    assert found == {"end_id": None, "pad_id": -1, **expected}


@pytest.mark.parametrize(
    ("model", "file", "setting"),
    [
        ("folder", "config", {"model_type": "bert"}),
        ("folder", "config", {"activation_function": "prelu"}),
        ("folder", "config", {"pruned_heads": {"0": [1]}}),
        ("folder", "config", {"quantization_config": {"bits": 4}}),
        ("folder", "config", {"n_head": "two"}),
        ("folder", "config", {"num_beams": 4}),
        ("folder", "generation_config", {"forced_eos_token_id": 0}),
        ("folder", "generation_config", {"bad_words_ids": [[3]]}),
        ("chat_folder", "config", {"hidden_act": "gelu"}),
        ("chat_folder", "config", {"is_causal": False}),
        ("chat_folder", "config", {"partial_rotary_factor": 0.5}),
        ("chat_folder", "config", {"layer_types": ["chunked_attention"], "model_type": "qwen2"}),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_obeyed_is_named(model, file, setting, request, generate):
    folder = request.getfixturevalue(model)
    change(folder / f"{file}.json", num_key_value_heads=2, **setting)
    with pytest.raises(SystemExit, match=f"(?s)Cannot use.*{next(iter(setting))}"):
        generate(folder, "a")


def test_refusals(folder, generate):
    def assert_refused(message, prompt="hello"):
        with pytest.raises(SystemExit, match=message):
            generate(folder, prompt)

    assert_refused("16 positions, too few for a prompt of 5 tokens and 40 more")
    change(folder / "config.json", eos_token_id=None)
    assert_refused("no token to start from", prompt="")
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER)[:-9])
    assert_refused(r"Cannot read .*tokenizer")
    (folder / "tokenizer.json").unlink()
    assert_refused(r"lacks tokenizer\.json")


def test_a_model_s_own_code_never_runs(folder, generate):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    change(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    assert pretrained.load(str(folder)).tokenizer.encode("ab") == [0, 1]
    change(folder / "config.json", auto_map={"AutoConfig": "own.Own"})
    with pytest.raises(SystemExit, match="cannot obey auto_map"):
        generate(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("is_partly_cached", [False, True])
def test_with_no_network_the_model_is_not_said_to_lack_a_file(
    is_partly_cached, folder, generate, monkeypatch
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(folder))
    if is_partly_cached:
        cached, commit = folder / "models--some--model", "a" * 40
        (snapshot := cached / "snapshots" / commit).mkdir(parents=True)
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text(commit)
        (folder / "config.json").rename(snapshot / "config.json")
    with pytest.raises(SystemExit, match=r"could not be read from the .* hub.*your connection"):
        generate("some/model")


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
        "config.json": config,
        "generation_config.json": {"eos_token_id": end},
        "tokenizer.json": TOKENIZER | {"model": vocabulary, "added_tokens": added},
        "tokenizer_config.json": {
            "chat_template": TEMPLATE,
            "eos_token": symbols[end],
            "tokenizer_class": "PreTrainedTokenizerFast",
        },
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


def first_prompt(folder, message):
    tokenizer = pretrained.read_tokenizer(str(folder), folder)
    chat = Conversation(None, tokenizer, None, context=48, max_new_tokens=8)
    return tokenizer.decode(chat.prompt([{"role": "user", "content": message}]))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ([{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}], "b"),
        ("a{% generation %}b{% endgeneration %}", "ab"),
        ("{{ (messages[0].content | tojson)[1:-1] }}", "café"),
        ("{{ 'a' if tools is none else 'b' }}", "a"),
    ],
    ids=["a list", "generation", "tojson", "tools"],
)
def test_templates_are_read_as_their_authors_expect(template, expected, chat_folder):
    change(chat_folder / "tokenizer_config.json", chat_template=template)
    assert first_prompt(chat_folder, "café") == expected


def test_a_template_s_own_file_comes_first_and_its_errors_are_told(chat_folder):
    (file := chat_folder / "chat_template.jinja").write_text("own")
    assert first_prompt(chat_folder, "hi") == "own"
    file.write_text("{{ raise_exception('No users, please.') }}")
    with pytest.raises(ValueError, match="chat template failed: No users, please"):
        first_prompt(chat_folder, "hi")


def test_a_template_cannot_reach_python_s_insides(chat_folder):
    (chat_folder / "chat_template.jinja").write_text(
        "{{ ('{0.__class__.__mro__}' | attr('format'))(0) }}"
    )
    with pytest.raises(ValueError, match=r"chat template failed.*unsafe"):
        first_prompt(chat_folder, "hi")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert (
        "jinja2>=3.1.6" in project["optional-dependencies"]["pretrained"]
    )  # which closed that way


@pytest.mark.parametrize(
    ("kind", "reads_the_start"), [("sliding_attention", False), ("full_attention", True)]
)
def test_mistral_s_layer_types_say_which_blocks_have_a_window(kind, reads_the_start, chat_folder):
    settings = {"model_type": "mistral", "num_key_value_heads": 2, "sliding_window": 2}
    change(chat_folder / "config.json", **settings, layer_types=[kind])
    logits = pretrained.load(str(chat_folder)).model(np.array([[0, 1, 2], [5, 1, 2]]))[:, -1]
    assert (np.abs(logits[0] - logits[1]).max() > 1e-4) == reads_the_start


def test_a_model_without_a_chat_template_is_refused(folder, monkeypatch):
    (folder / "tokenizer_config.json").write_text("{}")
    monkeypatch.setattr("sys.argv", ["chat.py", f"--model={folder}"])
    with pytest.raises(SystemExit, match="has no chat template"):
        script("chat").main()
