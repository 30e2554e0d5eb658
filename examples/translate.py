"""Trains a translator, or translates with one.

With no corpus it learns English to French from a small grammar. A corpus is two line-aligned
files, or one file of tab-separated pairs; either may be gzipped.
"""

import argparse
import sys
import time
from pathlib import Path

from support import process  # isort: skip  (first: it quiets TensorFlow's import)

import keras
import numpy as np

import keras_attention as ka
from data import translation
from data.batching import Batcher
from data.corpus import CorpusError
from keras_attention import text
from models import recurrent, transformer
from models.decoding import draw_alignment, generate
from support import serving
from support.settings import Settings, for_corpus, for_grammar
from support.training import train


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    models = ["bahdanau", "transformer", "fixed"]
    parser.add_argument("--model", choices=models, default=models[0], help="default: bahdanau")
    for name, purpose in (
        ("train", "the corpus to learn from"),
        ("valid", "picks the best weights (default: held out of --train)"),
        ("test", "gives the scores (default: held out of --train)"),
    ):
        parser.add_argument(f"--{name}", nargs="+", type=Path, metavar=("SRC", "TGT"), help=purpose)
    parser.add_argument(
        "--minutes",
        type=process.positive_number,
        metavar="M",
        help="the most time to train for (default: 15 with a corpus, else 3.5)",
    )
    parser.add_argument(
        "--beam-size",
        type=process.positive_integer,
        metavar="N",
        help="1 is greedy search (default: 4, or with --load the size that was exported)",
    )
    process.add_training_arguments(parser, out="runs/translate-MODEL")
    parser.add_argument("--load", type=Path, metavar="DIR", help="translate with this finished run")
    parser.add_argument(
        "sentences", nargs="*", metavar="SENTENCE", help="for --load (default: standard input)"
    )
    args = parser.parse_args()
    if any(len(paths or []) > 2 for paths in (args.train, args.valid, args.test)):
        parser.error("a corpus is one file of tab-separated pairs, or two line-aligned files")
    if (args.valid or args.test) and not args.train:
        parser.error("--valid and --test go with --train")
    if args.sentences and not args.load:
        parser.error("to translate a sentence, name a finished run with --load DIR")
    for name, value in vars(args).items():
        for_training = name not in ("load", "sentences", "beam_size", "seed")
        if args.load and for_training and value != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} is for training, and does not go with --load")
    return args


def build_model(name: str, vocabulary_size: int, settings: Settings, scale: bool) -> keras.Model:
    width, dropout = settings.width, settings.dropout
    if name == "transformer":
        return transformer.build(
            vocabulary_size,
            width=width,
            depth=settings.depth,
            heads=4,
            dropout=dropout,
            scale=scale,
        )
    attention = ka.BahdanauAttention(width, scale=scale) if name == "bahdanau" else None
    return recurrent.build(
        vocabulary_size, attention, width=width, units=2 * width, dropout=dropout
    )


def train_translator(args: argparse.Namespace) -> None:
    process.require("tensorflow_text", "sentencepiece", "matplotlib", "sacrebleu")
    import sacrebleu

    keras.utils.set_random_seed(args.seed)
    beam_size = args.beam_size or 4

    # Data
    if args.train:
        splits = translation.from_files(args.train, args.valid, args.test, args.seed)
        settings = for_corpus(splits.train, args.minutes or 15)
    else:
        splits, settings = translation.from_grammar(args.seed), for_grammar(args.minutes)
    out = args.out or Path("runs") / f"translate-{args.model}"
    process.make_folder(out)
    sentences = (sentence for pair in splits.train for sentence in pair)
    tokenizer = text.Tokenizer.learn(sentences, settings.vocabulary_size)
    start_id, end_id = tokenizer.start_id, tokenizer.end_id
    _, sources, targets = translation.encode("training", splits.train, tokenizer)
    _, valid_sources, valid_targets = translation.encode("validation", splits.valid, tokenizer)
    limit = translation.MAX_SERVING_TOKENS
    test, test_ids, _ = translation.encode("test", splits.test, tokenizer, limit)
    print(f"{len(sources)} training pairs, {tokenizer.vocabulary_size} subwords.")

    # Model and training
    model = build_model(args.model, tokenizer.vocabulary_size, settings, scale=not args.no_scale)
    batcher = Batcher(start_id, end_id, settings.tokens_per_batch, settings.buckets)
    batches = batcher.endless(sources, targets, args.seed)
    metrics = train(model, batches, batcher.once(valid_sources, valid_targets), settings.budget)

    # Saving
    model.save(out / "model.keras")
    tokenizer.save(out / "tokenizer.model")
    serving.export(out / "saved_model", model, tokenizer, beam_size)

    # Scores, through the reloaded SavedModel
    translator = serving.Translator(out)
    questions, references = (list(side) for side in zip(*test, strict=True))
    began = time.monotonic()
    answers = translator(questions)
    metrics["translation_seconds"] = round(time.monotonic() - began, 1)
    for question, answer in zip(questions[:5], answers, strict=False):
        print(f"\n  {question}\n  {answer}")
    exact = np.mean([a == b for a, b in zip(answers, references, strict=True)])
    bleu = sacrebleu.corpus_bleu(answers, [references]).score
    print(f"\nOn {len(test)} held-out sentences: {exact:.1%} exact, BLEU {bleu:.1f}.")

    # The picture
    def labels(ids: list[int]) -> list[str]:
        return [token.lstrip("▁") for token in tokenizer.tokens(ids)]

    readable = min(test_ids, key=lambda ids: abs(len(ids) - 13))
    draw_alignment(out / "alignment.png", model, readable, start_id, end_id, labels, beam_size)
    scores = {"exact_match": exact, "bleu": bleu, "beam_size": beam_size}
    process.write_metrics(out, {"model": args.model, **scores, **metrics})

    sample = questions[:32]
    direct = generate(model, tokenizer(sample), start_id, end_id, beam_size)
    if [x.decode() for x in tokenizer.detokenize(direct.ids).numpy()] != translator(sample):
        sys.exit("The reloaded SavedModel gives other translations than the Keras model.")
    print("The reloaded SavedModel gives the same translations as the Keras model.")


def translate(args: argparse.Namespace) -> None:
    process.require("tensorflow_text", extra="text")
    typed = not args.sentences and sys.stdin.isatty()
    lines = args.sentences or serving.standard_input()
    batch_size = 1 if typed else serving.LINES_PER_CALL
    serving.translate_lines(serving.load(args.load, args.beam_size), lines, batch_size)


def main() -> None:
    args = parse_arguments()
    process.keep_freed_memory()
    try:
        translate(args) if args.load else train_translator(args)
    except CorpusError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
