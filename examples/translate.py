"""Trains a translator, or translates with one that was trained earlier.

    python examples/translate.py --out runs/toy
    python examples/translate.py --load runs/toy "she sees a red car"
    python examples/translate.py --train pairs.tsv --minutes 30 --out runs/mine

Without --train, it learns English to French from a small built-in grammar.

A corpus is either two files whose lines translate each other, or one TSV or CSV
file with a pair on each line. The files may be gzipped. To resume a run that
was stopped, run the same command again. docs/training.md has the details.
"""

import argparse
import sys
import time

from ka_examples.cli import process  # isort: skip  (first: it readies the process for Keras)

import keras
import numpy as np
import tensorflow as tf

from ka_examples.cli import planning
from ka_examples.cli.translate_flags import parse_arguments
from ka_examples.data import translation
from ka_examples.data.files import atomic_write
from ka_examples.data.lines import CorpusError, stream_lines
from ka_examples.serving import alignment, answering, saved_model
from ka_examples.serving.bleu import score_bleu
from ka_examples.training import devices, translator
from ka_examples.training.loop import train


def train_translator(args: argparse.Namespace) -> None:
    process.require("tensorflow_text", "sentencepiece", "matplotlib", "sacrebleu", "babel")
    if args.train and args.model == "transformer":
        process.halve_threads()

    # Data
    if args.train:
        form = {name: vars(args)[name] for name in ("columns", "delimiter", "encoding", "header")}
        splits = translation.from_files(args.train, args.valid, args.test, args.seed, **form)
    else:
        splits, _ = translation.from_grammar(args.seed)
    strategy = devices.make_strategy() if args.distribute else tf.distribute.get_strategy()
    run, settings, tokenizer = planning.begin(args, splits, strategy)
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
    beam_size = args.beam_size or saved_model.BEAM_SIZE
    with atomic_write(run.out / "model.keras") as path:
        model.save(path)
    with atomic_write(run.out / "saved_model") as path:
        saved_model.export(path, model, tokenizer, beam_size)
    if args.model != "fixed":
        readable = min(test_ids, key=lambda ids: abs(len(ids) - 13))
        alignment.draw(run.out / "alignment.png", model, tokenizer, readable, beam_size)

    # Scores, through the reloaded SavedModel
    served = saved_model.SavedTranslator(run.out)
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

    sample = questions[:32]
    direct = saved_model.decoder_of(model, tokenizer, beam_size)(tokenizer(sample))
    if [x.decode() for x in tokenizer.detokenize(direct.ids).numpy()] != served(sample):
        sys.exit(
            "The reloaded SavedModel and the Keras model give different translations, so the "
            "export is faulty. Use model.keras instead."
        )
    print("The reloaded SavedModel gives the same translations as the Keras model.")
    run.finish({"model": args.model, **scores, **metrics})


def translate(args: argparse.Namespace) -> None:
    process.require("tensorflow_text", extra="text")
    if args.plot:
        process.require("matplotlib", extra="plot")
        alignment.plot(args.load, args.plot, args.sentences[0], args.beam_size)
        return
    typed = not args.sentences and sys.stdin.isatty()
    lines = args.sentences or stream_lines("Standard input", sys.stdin.buffer, args.encoding)
    batch_size = 1 if typed else saved_model.LINES_PER_CALL
    answering.translate_lines(
        saved_model.load(args.load, args.beam_size), lines, batch_size, args.encoding
    )


def main() -> None:
    args = parse_arguments(__doc__)
    try:
        translate(args) if args.load else train_translator(args)
    except CorpusError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    process.run(main)
