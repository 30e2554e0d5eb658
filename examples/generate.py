"""Continues prompts with distilgpt2, rebuilt in Keras on this package's layers."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from ka_examples.cli import process  # isort: skip  (first: it readies the process for Keras)

import keras

import keras_attention as ka
from ka_examples.cli import flags
from ka_examples.data.files import reading
from ka_examples.models import gpt2

FILES = ("config.json", "tokenizer.json", "model.safetensors")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", default=["The history of Paris"])
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help=f"a GPT-2 model on the Hugging Face hub, or a folder with {', '.join(FILES)} "
        "(default: %(default)s, about 350 MB)",
    )
    parser.add_argument(
        "--max-new-tokens", type=flags.positive_integer, default=40, help="default: 40"
    )
    parser.add_argument(
        "--temperature", type=float, default=0.0, help="above 0, samples (default: 0)"
    )
    parser.add_argument(
        "--top-k", type=flags.positive_integer, help="samples among this many tokens"
    )
    parser.add_argument("--top-p", type=float, help="samples among tokens of this much probability")
    parser.add_argument(
        "--repetition-penalty", type=float, default=1.0, help="above 1, repeats less (default: 1)"
    )
    parser.add_argument("--seed", type=int, help="to sample the same texts again")
    return parser.parse_args()


def find_files(model: str) -> list[Path]:
    from huggingface_hub import hf_hub_download

    if Path(model).is_dir():
        if missing := [name for name in FILES if not (Path(model) / name).is_file()]:
            sys.exit(f"{model} lacks {', '.join(missing)}.")
        return [Path(model) / name for name in FILES]
    try:
        return [Path(hf_hub_download(model, name)) for name in FILES]
    except (OSError, ValueError) as error:
        sys.exit(f"{model} is no folder, and could not be read from the hub: {error}")


def load_tokenizer(path: Path) -> Any:
    """Reads a `tokenizer.json`, and turns off any cutting or padding of prompts."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on, only a compiled one encodes.
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def main() -> None:
    args = parse_arguments()
    process.require("huggingface_hub", "safetensors", "tokenizers", extra="pretrained")
    from safetensors.numpy import load_file

    config_file, tokenizer_file, weights_file = find_files(args.model)
    with reading(config_file):
        config = json.loads(config_file.read_text(encoding="utf-8"))
    with reading(tokenizer_file):
        tokenizer = load_tokenizer(tokenizer_file)
    with reading(weights_file):
        tensors = load_file(weights_file)
    try:
        config = gpt2.read_config(config, tensors)
        model = gpt2.build(config)
        gpt2.load_weights(model, tensors)
    except KeyError as error:
        sys.exit(f"Cannot use {args.model}: its weights lack {error}, which its config.json needs.")
    except ValueError as error:
        sys.exit(f"Cannot use {args.model}: {error}.")

    end_id = config["eos_token_id"]
    prompts = [tokenizer.encode(prompt).ids or [end_id] for prompt in args.prompts]
    if (longest := max(map(len, prompts))) + args.max_new_tokens > config["n_positions"]:
        sys.exit(
            f"The model has {config['n_positions']} positions, too few for a prompt of {longest} "
            f"tokens and {args.max_new_tokens} more. Shorten it, or lower --max-new-tokens."
        )

    options = ("temperature", "top_k", "top_p", "repetition_penalty", "seed")
    try:  # Every id is a token, so -1 pads.
        generator = ka.Generator(model, end_id, pad_id=-1, **{x: getattr(args, x) for x in options})
        ids = keras.utils.pad_sequences(prompts, value=-1)
        result = generator(ids, args.max_new_tokens)
    except ValueError as error:
        sys.exit(str(error))
    for prompt, continuation in zip(prompts, result.ids.numpy().tolist(), strict=True):
        print(tokenizer.decode(prompt + continuation))


if __name__ == "__main__":
    main()
