"""Trains a translator, or translates with one.

With no corpus it learns English to French from a small grammar. A corpus is two line-aligned
files, or one file of pairs: tab-separated, or a spreadsheet's CSV. Either may be gzipped.
Training that was stopped goes on when the same command is run again.
"""

import argparse
import dataclasses
import json
import sys
import time
from pathlib import Path
from typing import Any

from ka_examples import process  # isort: skip  (first: it readies the process for Keras)

import keras
import numpy as np
import tensorflow as tf

from ka_examples import alignment, answering, devices, flags, serving, translator
from ka_examples.bleu import score_bleu
from ka_examples.data import translation
from ka_examples.data.lines import CorpusError, stream_lines
from ka_examples.files import reading, replacing
from ka_examples.runs import Run
from ka_examples.settings import BATCH_TOKENS, GRAMMAR_MINUTES, Settings, for_corpus, for_grammar
from ka_examples.training import train
from keras_attention import text


def add_form_arguments(parser: argparse.ArgumentParser) -> None:
    def delimiter(text: str) -> str:
        text = {"tab": "\t", "\\t": "\t"}.get(text, text)
        if len(text) != 1 or text in '"\r\n':
            raise argparse.ArgumentTypeError(f'must be one character or "tab", not {text!r}')
        return text

    def encoding(text: str) -> str:
        try:
            "a".encode(text)
        except LookupError:
            raise argparse.ArgumentTypeError(f"{text!r} is unknown. Try windows-1252") from None
        return text

    form = parser.add_argument_group("how the files are saved, where that is not plain")
    form.add_argument(
        "--columns",
        nargs="+",
        metavar=("SOURCE", "TARGET"),
        help="the two columns of a file of pairs, by name or by number from 1",
    )
    form.add_argument("--delimiter", type=delimiter, help='one character, or "tab"')
    form.add_argument("--encoding", type=encoding, help="also of --load's standard input")
    form.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether the first row is names"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    models = ["bahdanau", "transformer", "fixed", "coverage"]
    parser.add_argument("--model", choices=models, default=models[0], help="default: bahdanau")
    for name, purpose in (
        ("train", "the corpus to learn from"),
        ("valid", "picks the best weights (default: held out of --train)"),
        ("test", "gives the scores (default: held out of --train)"),
    ):
        parser.add_argument(f"--{name}", nargs="+", type=Path, metavar=("SRC", "TGT"), help=purpose)
    add_form_arguments(parser)
    parser.add_argument(
        "--minutes",
        type=flags.positive_number,
        metavar="M",
        help="the most time to train for (default: 15 with a corpus, else 3.5)",
    )
    parser.add_argument(
        "--batch-tokens",
        type=flags.integer(*BATCH_TOKENS),
        metavar="N",
        help="target tokens in a batch, over all devices (default: from the corpus and the time)",
    )
    parser.add_argument(
        "--distribute",
        action="store_true",
        help="train on all of this machine's GPUs, or on the workers of TF_CONFIG",
    )
    parser.add_argument(
        "--beam-size",
        type=flags.integer(1, 100),
        metavar="N",
        help="1 is greedy search (default: 4, or with --load the size that was exported)",
    )
    flags.add_scale_argument(parser)
    flags.add_run_arguments(parser, out="runs/translate-MODEL")
    parser.add_argument("--load", type=Path, metavar="DIR", help="translate with this finished run")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="with --load, draw one sentence's alignment"
    )
    parser.add_argument(
        "sentences", nargs="*", metavar="SENTENCE", help="for --load (default: standard input)"
    )
    args = parser.parse_args()
    if any(len(paths or []) > 2 for paths in (args.train, args.valid, args.test)):
        parser.error("a corpus is one file of pairs, or two line-aligned files")
    if (args.valid or args.test) and not args.train:
        parser.error("--valid and --test go with --train")
    if args.columns and len(args.columns) == 1:
        args.columns = args.columns[0].split(",")
    if args.columns and len(args.columns) != 2:
        parser.error("--columns takes two: the source's, then the target's")
    tables = [paths for paths in (args.train, args.valid, args.test) if len(paths or []) == 1]
    if (args.columns or args.delimiter) and not tables:
        parser.error("--columns and --delimiter go with a corpus that is one file of pairs")
    if (args.encoding or args.header is not None) and not (args.train or args.load):
        parser.error("--encoding and --header go with --train")
    if args.sentences and not args.load:
        parser.error("to translate a sentence, name a finished run with --load DIR")
    if args.plot and len(args.sentences) != 1:
        parser.error('--plot draws one sentence: --load DIR --plot FILE "a sentence"')
    for name, value in vars(args).items():
        for_training = name not in ("load", "plot", "sentences", "beam_size", "seed", "encoding")
        if args.load and for_training and value != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} is for training, and does not go with --load")
    return args


def begin(
    args: argparse.Namespace, splits: translation.Splits, strategy: Any
) -> tuple[Run | None, Settings, text.Tokenizer]:
    """Claims the folder and fixes settings and vocabulary. Only the chief worker gets a `Run`."""
    minutes = args.minutes or (15 if args.train else GRAMMAR_MINUTES)
    if args.train:
        settings = for_corpus(splits.train, minutes, args.batch_tokens)
    else:
        settings = for_grammar(minutes, args.batch_tokens)
    given = {name: vars(args)[name] for name in ("model", "no_scale", "seed", "batch_tokens")}
    given.update(minutes=minutes, beam_size=args.beam_size or serving.BEAM_SIZE)
    command = {"script": "translate", **given, "corpus": splits.fingerprint()}

    run, plan, vocabulary = None, None, None
    with devices.stopping_together(strategy):
        if not args.distribute or devices.is_chief():
            out = args.out or Path("runs") / f"translate-{args.model}"
            run = Run(out, command, also=("alignment.png", "tokenizer.model"))
            plan = run.remember("settings", dataclasses.asdict(settings))
            if not (run.checkpoint.exists() and (out / "tokenizer.model").exists()):
                with replacing(out / "tokenizer.model") as path:
                    translation.learn_tokenizer(splits.train, plan["vocabulary_size"]).save(path)
            with reading(out / "tokenizer.model") as path:
                text.Tokenizer.load(path)
                vocabulary = path.read_bytes()

    shared: Any = devices.from_chief(strategy, json.dumps([command, plan]).encode())
    chief_command, plan = json.loads(shared)
    if command != chief_command:
        sys.exit(f"Every worker needs the chief's flags and corpus: {chief_command}, not {command}")
    shared = devices.from_chief(strategy, vocabulary)
    return run, Settings.from_dict(plan), text.Tokenizer(shared)


def train_translator(args: argparse.Namespace) -> None:
    process.require("tensorflow_text", "sentencepiece", "matplotlib", "sacrebleu")

    # Data
    if args.train:
        form = {name: vars(args)[name] for name in ("columns", "delimiter", "encoding", "header")}
        splits = translation.from_files(args.train, args.valid, args.test, args.seed, **form)
    else:
        splits, _ = translation.from_grammar(args.seed)
    strategy = devices.make_strategy() if args.distribute else tf.distribute.get_strategy()
    run, settings, tokenizer = begin(args, splits, strategy)
    batches, validation = translator.batches(splits, tokenizer, settings, args.seed)
    limit = translation.MAX_SERVING_TOKENS
    test, test_ids, _ = translation.encode("test", splits.test, tokenizer, limit)

    # Model and training
    def build() -> keras.Model:
        keras.utils.set_random_seed(args.seed)
        return translator.build(args.model, tokenizer.vocabulary_size, settings, not args.no_scale)

    with strategy.scope():
        model = build()
    metrics = train(model, batches, validation, settings.budget, run.checkpoint if run else None)
    if run is None:
        return
    if args.distribute:  # what is saved must not depend on the devices that trained it
        weights, model = model.get_weights(), build()
        model.set_weights(weights)

    # Saving
    beam_size = args.beam_size or serving.BEAM_SIZE
    with replacing(run.out / "model.keras") as path:
        model.save(path)
    with replacing(run.out / "saved_model") as path:
        serving.export(path, model, tokenizer, beam_size)
    if args.model != "fixed":
        readable = min(test_ids, key=lambda ids: abs(len(ids) - 13))
        alignment.draw(run.out / "alignment.png", model, tokenizer, readable, beam_size)

    # Scores, through the reloaded SavedModel
    served = serving.Translator(run.out)
    questions, references = (list(side) for side in zip(*test, strict=True))
    began = time.monotonic()
    answers = served(questions)
    metrics["translation_seconds"] = round(time.monotonic() - began, 1)
    for question, answer in zip(questions[:5], answers, strict=False):
        print(f"\n  {question}\n  {answer}")
    exact = np.mean([a == b for a, b in zip(answers, references, strict=True)])
    bleu, signature = score_bleu(answers, references)
    print(f"\nOn {len(test)} held-out sentences: {exact:.1%} exact, BLEU {bleu:.1f}.")
    scores = {
        "exact_match": exact,
        "bleu": bleu,
        "bleu_signature": signature,
        "beam_size": beam_size,
    }
    run.finish({"model": args.model, **scores, **metrics})

    sample = questions[:32]
    direct = serving.decoder_of(model, tokenizer, beam_size)(tokenizer(sample))
    if [x.decode() for x in tokenizer.detokenize(direct.ids).numpy()] != served(sample):
        sys.exit("The reloaded SavedModel gives other translations than the Keras model.")
    print("The reloaded SavedModel gives the same translations as the Keras model.")


def translate(args: argparse.Namespace) -> None:
    process.require("tensorflow_text", extra="text")
    if args.plot:
        process.require("matplotlib", extra="plot")
        alignment.plot(args.load, args.plot, args.sentences[0], args.beam_size)
        return
    typed = not args.sentences and sys.stdin.isatty()
    lines = args.sentences or stream_lines("Standard input", sys.stdin.buffer, args.encoding)
    batch_size = 1 if typed else serving.LINES_PER_CALL
    answering.translate_lines(
        serving.load(args.load, args.beam_size), lines, batch_size, args.encoding
    )


def main() -> None:
    args = parse_arguments()
    try:
        translate(args) if args.load else train_translator(args)
    except CorpusError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    process.run(main)
