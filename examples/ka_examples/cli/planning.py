"""What a translator's run fixes before training, for all its workers and for every restart."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from ka_examples.cli.runs import Run
from ka_examples.data import translation
from ka_examples.data.files import atomic_write, exit_if_unreadable
from ka_examples.serving import saved_model
from ka_examples.training import devices, speed
from ka_examples.training.settings import GRAMMAR_MINUTES, Settings, for_corpus, for_grammar
from keras_attention import text


def begin(
    args: argparse.Namespace, splits: translation.Splits, strategy: Any
) -> tuple[Run | None, Settings, text.Tokenizer]:
    """Claims the folder and fixes settings and vocabulary. Only the chief worker gets a `Run`."""
    minutes = args.minutes or (15 if args.train else GRAMMAR_MINUTES)
    if args.train:
        measured = speed.measure(strategy.num_replicas_in_sync)
        settings = for_corpus(splits.train, args.model, minutes, measured, args.batch_tokens)
    else:
        settings = for_grammar(minutes, args.batch_tokens)
    given = {name: vars(args)[name] for name in ("model", "no_scale", "seed", "batch_tokens")}
    given.update(minutes=minutes, beam_size=args.beam_size or saved_model.BEAM_SIZE)
    command = {"script": "translate", **given, "corpus": splits.fingerprint()}

    run, plan, vocabulary = None, None, None
    with devices.stopping_together(strategy):
        if not args.distribute or devices.is_chief():
            out = args.out or Path("runs") / f"translate-{args.model}"
            run = Run(out, command, also=("alignment.png", "tokenizer.model"))
            plan = run.remember("settings", dataclasses.asdict(settings))
            if not (run.checkpoint.exists() and (out / "tokenizer.model").exists()):
                with atomic_write(out / "tokenizer.model") as path:
                    translation.learn_tokenizer(splits.train, plan["vocabulary_size"]).save(path)
            with exit_if_unreadable(out / "tokenizer.model") as path:
                text.Tokenizer.load(path)
                vocabulary = path.read_bytes()

    shared: Any = devices.from_chief(strategy, json.dumps([command, plan]).encode())
    chief_command, plan = json.loads(shared)
    if command != chief_command:
        sys.exit(
            "Every worker needs the same flags and corpus as the chief. "
            f"The chief has {chief_command}, but this worker has {command}."
        )
    shared = devices.from_chief(strategy, vocabulary)
    return run, Settings.from_dict(plan), text.Tokenizer(shared)
