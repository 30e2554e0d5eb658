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
            raise argparse.ArgumentTypeError(
                f"the encoding {text!r} is unknown. Give a name such as utf-8 or windows-1252"
            ) from None
        return text

    form = parser.add_argument_group("format of the corpus files")
    form.add_argument(
        "--columns",
        nargs=2,
        metavar=("SOURCE", "TARGET"),
        help="the source and target columns in a file of pairs, by name or by number from 1 "
        "(default: detected)",
    )
    form.add_argument(
        "--delimiter",
        type=delimiter,
        help='the character between columns, or "tab" (default: detected)',
    )
    form.add_argument(
        "--encoding",
        type=encoding,
        help="the encoding of files without a byte order mark, or with --load of standard input "
        "(default: detects UTF-8, UTF-16 or UTF-32)",
    )
    form.add_argument(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether the first row holds column names (default: detected)",
    )


def parse_arguments(description: str) -> argparse.Namespace:
    parser = flags.new_parser(description)
    models = ["bahdanau", "transformer", "fixed", "coverage"]
    parser.add_argument(
        "--model",
        choices=models,
        default=models[0],
        help="the model to train: a GRU with bahdanau or coverage attention, a transformer, or a "
        "GRU with one fixed vector and no attention (default: bahdanau)",
    )
    for name, purpose in (
        ("train", "the training corpus: two files, or one file of pairs (default: a toy grammar)"),
        ("valid", "the corpus that selects the best weights (default: held out of --train)"),
        ("test", "the corpus for the final scores (default: held out of --train)"),
    ):
        parser.add_argument(f"--{name}", nargs="+", type=Path, metavar=("SRC", "TGT"), help=purpose)
    add_form_arguments(parser)
    parser.add_argument(
        "--minutes",
        type=flags.positive_number,
        metavar="M",
        help="the time limit for training (default: 15 with --train, 3.5 without)",
    )
    parser.add_argument(
        "--batch-tokens",
        type=flags.integer(*BATCH_TOKENS),
        metavar="N",
        help="the number of target tokens in a batch, over all devices (default: chosen from the "
        "corpus's size and --minutes, or 800 without --train)",
    )
    parser.add_argument(
        "--distribute",
        action="store_true",
        help="train on all of this machine's GPUs, or on the workers that TF_CONFIG lists "
        "(default: one device)",
    )
    parser.add_argument(
        "--beam-size",
        type=flags.integer(1, 100),
        metavar="N",
        help="the beam size for translating. 1 is greedy search (default: 4, or with --load the "
        "size that the run was saved with)",
    )
    flags.add_scale_argument(parser)
    flags.add_run_arguments(parser, out="runs/translate-MODEL")
    parser.add_argument(
        "--load",
        type=Path,
        metavar="DIR",
        help="do not train, but translate with the finished run in this folder",
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="with --load and one sentence, also save a picture of the attention weights, such as "
        "a .png, .pdf or .svg file (default: no picture)",
    )
    parser.add_argument(
        "sentences",
        nargs="*",
        metavar="SENTENCE",
        help="with --load, the sentences to translate (default: each line of standard input)",
    )
    args = parser.parse_args()
    refuse_conflicts(parser, args)
    return args


def refuse_conflicts(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if any(len(paths or []) > 2 for paths in (args.train, args.valid, args.test)):
        parser.error(
            "too many files: --train, --valid and --test each take one file of pairs, or two "
            "line-aligned files"
        )
    if (args.valid or args.test) and not args.train:
        parser.error("--valid and --test go with --train. Give a training corpus too")
    tables = [paths for paths in (args.train, args.valid, args.test) if len(paths or []) == 1]
    if (args.columns or args.delimiter) and not tables:
        parser.error("--columns and --delimiter apply only to a corpus that is one file of pairs")
    if (args.encoding or args.header is not None) and not (args.train or args.load):
        parser.error("--encoding and --header describe corpus files. Give those with --train")
    if args.sentences and not args.load:
        parser.error("to translate a sentence, name a finished run with --load DIR")
    if args.plot and len(args.sentences) != 1:
        parser.error('--plot draws one sentence: --load DIR --plot FILE "a sentence"')
    for name, value in vars(args).items():
        for_training = name not in ("load", "plot", "sentences", "beam_size", "seed", "encoding")
        if args.load and for_training and value != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} is for training. Leave it out with --load")
