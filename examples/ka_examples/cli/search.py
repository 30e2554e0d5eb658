"""Chooses how a pretrained model writes: by the flags, or else by its generation_config.json."""

import argparse
import sys
from typing import Any

import numpy as np

from ka_examples.cli import flags

FLAGS = ("temperature", "top_k", "top_p", "repetition_penalty", "seed")
# The settings that are obeyed, each with `Generator`'s name for it.
RULES = {
    "repetition_penalty": "repetition_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "min_new_tokens": "min_new_tokens",
    "suppress_tokens": "suppress_ids",
}
FILTERS = ("top_k", "top_p", "min_p")
OBEYED = {*RULES, *FILTERS, "do_sample", "temperature", "eos_token_id"}
# These change no token of a greedy or a sampled text. --max-new-tokens always sets its length.
HARMLESS = {
    *("max_length", "max_new_tokens", "bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("length_penalty", "early_stopping", "use_cache", "cache_implementation", "disable_compile"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "transformers_version", "_from_model_config"),
}
# The numbers with which other settings do nothing. Older files spell them all out.
NEUTRAL = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences", "typical_p"], 1),
    **dict.fromkeys(["min_length", "epsilon_cutoff", "eta_cutoff", "diversity_penalty"], 0),
    **{"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0},
}


def add_flags(parser: argparse.ArgumentParser, new_tokens: int) -> None:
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
        help="0 always picks the most likely token. A value above 0 samples, and higher values "
        "give more varied text (default: the model's, or 0)",
    )
    parser.add_argument(
        "--top-k",
        type=count,
        help="sample only from this many of the most likely tokens. Needs a --temperature above 0 "
        "(default: the model's, or all tokens)",
    )
    parser.add_argument(
        "--top-p",
        type=float,
        help="sample only from the most likely tokens whose probabilities add up to this value. "
        "Needs a --temperature above 0 (default: the model's, or all tokens)",
    )
    parser.add_argument(
        "--repetition-penalty",
        type=float,
        help="a value above 1 makes repeated tokens less likely "
        "(default: the model's, or 1 for no penalty)",
    )
    parser.add_argument(
        "--seed",
        type=int,
        help="the random seed, to make sampling repeatable (default: a new one for each run)",
    )


def end_ids(settings: Any) -> list[int]:
    return [] if settings.eos_token_id is None else np.ravel(settings.eos_token_id).tolist()


def options(settings: Any, args: argparse.Namespace) -> dict[str, Any]:
    """`Generator`'s arguments, from transformers' `GenerationConfig` and the flags."""
    for name in sorted(type(settings)().to_dict().keys() - OBEYED - HARMLESS):
        value = getattr(settings, name)
        if value is not False and value not in (None, [], NEUTRAL.get(name)):
            sys.exit(
                f"Cannot use {args.model}: this script cannot obey its {name} of {value}. "
                "Give a folder whose generation_config.json leaves that out."
            )
    chosen = {ours: x for name, ours in RULES.items() if (x := getattr(settings, name))}
    given = {name: x for name in FLAGS if (x := getattr(args, name)) is not None}
    if settings.do_sample:
        chosen["temperature"] = 1.0 if settings.temperature is None else settings.temperature
    if (chosen | given).get("temperature"):
        chosen |= {name: x for name in FILTERS if (x := getattr(settings, name))}
        if settings.do_sample and settings.top_k is None:
            chosen["top_k"] = 50  # the default of transformers
    # Every id is a token, so -1 pads.
    return {"end_id": end_ids(settings) or None, "pad_id": -1, **chosen, **given}
