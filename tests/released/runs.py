"""An unfinished run of translate.py, small enough to commit."""

import argparse

import tensorflow as tf

from ka_examples.cli import planning
from ka_examples.data.translation import Splits
from ka_examples.models.decoding import Decoder

MODELS = ["bahdanau", "transformer"]
PAIRS = [("the man sleeps", "l'homme dort"), ("a red star", "une étoile rouge")]
SPLITS = Splits(PAIRS, PAIRS, PAIRS)
SENTENCES = ["the man sleeps", " été ▁ 🙂", ""]


def begin(model, out):
    flags = dict.fromkeys(["train", "minutes", "batch_tokens", "beam_size"])
    args = argparse.Namespace(
        **flags, model=model, out=out, seed=0, no_scale=False, distribute=False
    )
    return planning.begin(args, SPLITS, tf.distribute.get_strategy())


def scores(model, tokenizer):
    result = Decoder(model, tokenizer.start_id, tokenizer.end_id)(tokenizer(SENTENCES[:1]))
    return result.scores.numpy().tolist()
