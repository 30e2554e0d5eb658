"""The command line of `translate.py`."""

import argparse
from pathlib import Path

from ka_examples.cli import flags
from ka_examples.training.settings import BATCH_TOKENS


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


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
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
    if args.columns and len(args.columns) == 1:
        args.columns = args.columns[0].split(",")
    refuse_conflicts(parser, args)
    return args


def refuse_conflicts(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if any(len(paths or []) > 2 for paths in (args.train, args.valid, args.test)):
        parser.error("a corpus is one file of pairs, or two line-aligned files")
    if (args.valid or args.test) and not args.train:
        parser.error("--valid and --test go with --train")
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
