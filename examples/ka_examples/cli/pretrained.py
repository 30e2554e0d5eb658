"""Reads a language model from the Hugging Face hub or from a folder, onto this package's layers."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ka_examples.cli import process
from ka_examples.data.files import exit_if_unreadable
from ka_examples.models import gpt2, llama

FAMILIES: dict[str, Any] = {"gpt2": gpt2, **dict.fromkeys(llama.MODEL_TYPES, llama)}
UNSUPPORTED = ("auto_map", "per_layer_config", "pruned_heads", "quantization_config")
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SMALL_FILES = ["config.json", "generation_config.json", "*token*.json", "chat_template.*", INDEX]


class Pretrained(NamedTuple):
    model: Any
    tokenizer: Any
    settings: Any  # transformers' `GenerationConfig`
    positions: int


def add_flag(parser: argparse.ArgumentParser, model: str, size: str) -> None:
    parser.add_argument(
        "--model",
        default=model,
        help="the name of a GPT-2, Llama, Mistral or Qwen2 model on the Hugging Face hub, or a "
        "folder with its config.json, tokenizer.json and model.safetensors "
        f"(default: %(default)s, a download of about {size})",
    )


def fetch(source: str, patterns: list[str]) -> Path:
    """A folder with all of the model's files that match. What is not there, the model lacks."""
    import huggingface_hub as hub

    if Path(source).is_dir():
        return Path(source)
    try:
        folder = hub.snapshot_download(source, allow_patterns=patterns)
        # With no network, only this list shows whether the cache holds all that the hub does.
        hub.get_cached_repo_tree(source)
    except (
        Exception
    ) as error:  # the HTTP client's errors have no base class in common with the hub's
        sys.exit(
            f"{source} is not a folder, and could not be read from the Hugging Face hub. "
            f"Check --model and your connection. ({error})"
        )
    return Path(folder)


def needed(source: str, path: Path) -> Path:
    if not path.is_file():
        sys.exit(f"{source} lacks {path.name}. Give a --model that has it.")
    return path


def read_config(source: str, folder: Path) -> Any:
    from transformers import AutoConfig, PreTrainedConfig

    with exit_if_unreadable(needed(source, folder / "config.json")):
        saved, _ = PreTrainedConfig.get_config_dict(folder)
        if (kind := saved.get("model_type")) not in FAMILIES:
            sys.exit(
                f"Cannot use {source}: its model_type is {kind}. "
                f"Give a --model of one of these types: {', '.join(FAMILIES)}."
            )
    refused = [*filter(saved.get, UNSUPPORTED)] + ["is_causal"] * (not saved.get("is_causal", True))
    if refused:
        sys.exit(f"Cannot use {source}: this script cannot obey {refused[0]} in its config.json.")
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its checks of the settings raise errors of several kinds
        sys.exit(f"Cannot use {source}: transformers refuses its config.json. {error}")


def read_settings(folder: Path) -> Any:
    """Older models keep their settings for generating in config.json."""
    from transformers import GenerationConfig

    path = folder / "generation_config.json"
    with exit_if_unreadable(path if path.is_file() else folder / "config.json") as found:
        return GenerationConfig.from_pretrained(folder, found.name)


def read_tokenizer(source: str, folder: Path) -> Any:
    from transformers import AutoTokenizer

    needed(source, folder / "tokenizer.json")  # without which transformers makes an empty one
    with exit_if_unreadable(folder / "tokenizer*.json"):
        # By name, since transformers mends the tokenizers of some models that it knows by name.
        return AutoTokenizer.from_pretrained(source, local_files_only=True, trust_remote_code=False)


def read_tensors(source: str) -> dict[str, np.ndarray]:
    """A large model comes in several files, which an index lists."""
    from safetensors.numpy import load_file

    folder, names, tensors = fetch(source, [WEIGHTS, INDEX]), [WEIGHTS], dict[str, np.ndarray]()
    if not (folder / WEIGHTS).is_file() and (folder / INDEX).is_file():
        with exit_if_unreadable(folder / INDEX) as index:
            names = sorted({*json.loads(index.read_bytes())["weight_map"].values()})
        folder = fetch(source, names)
    for path in [needed(source, folder / name) for name in names]:
        with exit_if_unreadable(path):
            tensors |= load_file(path)
    return tensors


def load(source: str, for_chat: bool = False) -> Pretrained:
    process.require("jinja2", "transformers", extra="pretrained")
    # Or transformers would say that it has no models without PyTorch. None of them is needed.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    folder = fetch(source, SMALL_FILES)
    config, settings = read_config(source, folder), read_settings(folder)
    tokenizer = read_tokenizer(source, folder)
    if for_chat and not tokenizer.chat_template:
        sys.exit(
            f"{source} has no chat template. Give a chat model as --model, or use generate.py."
        )
    family, tensors = FAMILIES[config.model_type], read_tensors(source)
    # As in transformers, an output matrix that was saved is used, whatever the setting says.
    config.tie_word_embeddings &= "lm_head.weight" not in tensors
    try:
        model = family.build(config)
        family.load_weights(model, tensors)
    except KeyError as error:
        sys.exit(f"Cannot use {source}: its weights lack {error}, which its config.json needs.")
    except ValueError as error:
        sys.exit(f"Cannot use {source}: {error}.")
    return Pretrained(model, tokenizer, settings, config.max_position_embeddings)
