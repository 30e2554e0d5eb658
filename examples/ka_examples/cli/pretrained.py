"""Reads a language model from the Hugging Face hub or from a folder, onto this package's layers."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ka_examples.cli import flags, process
from ka_examples.data.files import exit_if_unreadable
from ka_examples.models import gpt2, llama

FAMILIES: dict[str, Any] = {"gpt2": gpt2, **dict.fromkeys(llama.MODEL_TYPES, llama)}
SEARCH_OPTIONS = ("temperature", "top_k", "top_p", "repetition_penalty", "seed")


class Pretrained(NamedTuple):
    model: Any
    tokenizer: Any
    end_ids: list[int]
    positions: int


def add_flags(parser: argparse.ArgumentParser, model: str, size: str, new_tokens: int) -> None:
    parser.add_argument(
        "--model",
        default=model,
        help="the name of a GPT-2, Llama, Mistral or Qwen2 model on the Hugging Face hub, or a "
        "folder with its config.json, tokenizer.json and model.safetensors "
        f"(default: %(default)s, a download of about {size})",
    )
    count = flags.positive_integer
    parser.add_argument(
        "--max-new-tokens",
        type=count,
        default=new_tokens,
        help="the maximum number of tokens to generate for each prompt (default: %(default)s)",
    )
    parser.add_argument(
        "--temperature",
        type=float,
        default=0.0,
        help="0 always picks the most likely token. A value above 0 samples, and higher values "
        "give more varied text (default: 0)",
    )
    parser.add_argument(
        "--top-k",
        type=count,
        help="sample only from this many of the most likely tokens. Needs a --temperature above 0 "
        "(default: all tokens)",
    )
    parser.add_argument(
        "--top-p",
        type=float,
        help="sample only from the most likely tokens whose probabilities add up to this value. "
        "Needs a --temperature above 0 (default: all tokens)",
    )
    parser.add_argument(
        "--repetition-penalty",
        type=float,
        default=1.0,
        help="a value above 1 makes repeated tokens less likely (default: 1, no penalty)",
    )
    parser.add_argument(
        "--seed",
        type=int,
        help="the random seed, to make sampling repeatable (default: a new one for each run)",
    )


def search_options(args: argparse.Namespace) -> dict[str, Any]:
    """For `Generator`. Every id is a token, so -1 pads."""
    return {"pad_id": -1, **{name: getattr(args, name) for name in SEARCH_OPTIONS}}


def find(source: str, name: str) -> Path | None:
    """One of the model's files, or None if it has no such file."""
    process.require("huggingface_hub", "jinja2", "safetensors", "tokenizers", extra="pretrained")
    from huggingface_hub import errors, hf_hub_download

    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    try:
        return Path(hf_hub_download(source, name))
    except (errors.EntryNotFoundError, OSError, ValueError) as error:
        if name != "config.json" and isinstance(error, errors.EntryNotFoundError):
            return None
        sys.exit(
            f"{source} is not a folder, and could not be read from the Hugging Face hub. "
            f"Check --model and your connection. ({error})"
        )


def needed(source: str, name: str) -> Path:
    return find(source, name) or sys.exit(f"{source} lacks {name}. Give a --model that has it.")


def read_json(path: Path) -> dict[str, Any]:
    with exit_if_unreadable(path):
        return dict(json.loads(path.read_bytes()))


def load_tokenizer(path: Path) -> Any:
    """Reads a `tokenizer.json`, and turns off any cutting or padding of prompts."""
    from tokenizers import Tokenizer

    with exit_if_unreadable(path):
        tokenizer: Any = Tokenizer.from_file(str(path))
        if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on, only a compiled one encodes.
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def load_tensors(source: str) -> dict[str, np.ndarray]:
    """A large model comes in several files, which an index lists."""
    from safetensors.numpy import load_file

    names, tensors = ["model.safetensors"], dict[str, np.ndarray]()
    if not find(source, names[0]) and (index := find(source, f"{names[0]}.index.json")):
        with exit_if_unreadable(index):
            names = sorted({*read_json(index)["weight_map"].values()})
    for path in [needed(source, name) for name in names]:
        with exit_if_unreadable(path):
            tensors |= load_file(path)
    return tensors


def load(source: str) -> Pretrained:
    saved = read_json(needed(source, "config.json"))
    if (kind := saved.get("model_type")) not in [*FAMILIES]:
        sys.exit(
            f"Cannot use {source}: its model_type is {kind}. "
            f"Give a --model of one of these types: {', '.join(FAMILIES)}."
        )
    tokenizer, tensors = load_tokenizer(needed(source, "tokenizer.json")), load_tensors(source)
    family = FAMILIES[saved["model_type"]]
    try:
        config = family.read_config(saved, tensors)
        model = family.build(config)
        family.load_weights(model, tensors)
    except KeyError as error:
        sys.exit(f"Cannot use {source}: its weights lack {error}, which its config.json needs.")
    except ValueError as error:
        sys.exit(f"Cannot use {source}: {error}.")
    positions = config["n_positions" if family is gpt2 else "max_position_embeddings"]
    return Pretrained(model, tokenizer, np.ravel(config["eos_token_id"]).tolist(), positions)


def chat_template(source: str) -> tuple[str, dict[str, str]]:
    """The Jinja text that turns messages into a prompt, and the special tokens that it may name."""
    settings = read_json(needed(source, "tokenizer_config.json"))
    tokens = {name: x for name, x in settings.items() if name.endswith("_token") and x}
    tokens = {name: x["content"] if isinstance(x, dict) else x for name, x in tokens.items()}
    if isinstance(text := settings.get("chat_template"), str):
        return text, tokens
    if path := find(source, "chat_template.jinja"):
        with exit_if_unreadable(path):
            return path.read_text(encoding="utf-8-sig"), tokens
    sys.exit(f"{source} has no chat template. Give a chat model as --model, or use generate.py.")
