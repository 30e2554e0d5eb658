"""Trains a GRU encoder and decoder to copy random strings of letters.

    python examples/copy_task.py --model bahdanau

It prints the share of held-out strings that are copied exactly. It saves the
model, its metrics and a picture of its attention in the --out folder. To resume
a run that was stopped, run the same command again.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from ka_examples.cli import process  # isort: skip  (first: it readies the process for Keras)

import keras
import numpy as np
import tensorflow as tf

from ka_examples.cli import flags
from ka_examples.cli.runs import Run
from ka_examples.data.batching import MATRIX, Batcher, pad
from ka_examples.data.copying import END_ID, START_ID, SYMBOLS, copied_right, draw, labels
from ka_examples.data.files import atomic_write, save_figure
from ka_examples.models import recurrent
from ka_examples.models.decoding import Decoder, draw_alignment
from ka_examples.models.mechanisms import MECHANISMS
from ka_examples.training.loop import Budget, train

UNITS = 64
LONG_TESTS = 100


def parse_arguments() -> argparse.Namespace:
    parser = flags.new_parser(__doc__)
    parser.add_argument(
        "--model",
        choices=MECHANISMS,
        default="bahdanau",
        help="the decoder's attention. fixed has none, and gets one vector for the whole input "
        "(default: bahdanau)",
    )
    parser.add_argument(
        "--length",
        type=flags.integer(3, 256),
        default=20,
        help="the length of the longest training string, from 3 to 256 (default: 20)",
    )
    parser.add_argument(
        "--test-length",
        type=flags.integer(1, 10_000),
        metavar="N",
        help=f"also test the trained model on {LONG_TESTS} strings of N letters (default: off)",
    )
    flags.add_steps_argument(parser, default=2000)
    flags.add_scale_argument(parser)
    flags.add_run_arguments(parser, out="runs/copy-MODEL")
    return parser.parse_args()


def make_sequences(longest: int, seed: int) -> tuple[list[Any], list[Any], list[Any]]:
    """Training, validation and test sequences. None of the last two is in the first."""
    random = np.random.default_rng(seed)
    drawn = draw(random, random.integers(1, longest + 1, size=100_000))
    # Single letters are too few to hold out: a model could not learn one that it never saw alone.
    held_out = list(dict.fromkeys(row for row in drawn[:5000] if len(row) > 1))[:1500]
    unseen = set(held_out)
    return [row for row in drawn if row not in unseen], held_out[:500], held_out[500:]


def main() -> None:
    args = parse_arguments()
    out = args.out or Path("runs") / f"copy-{args.model}"
    process.require("matplotlib", extra="plot")
    given = {name: value for name, value in vars(args).items() if name != "out"}
    run = Run(out, {"script": "copy_task", **given}, also=("alignment.png",))
    keras.utils.set_random_seed(args.seed)

    training, validation, test = make_sequences(args.length, args.seed)
    batcher = Batcher(START_ID, END_ID, tokens_per_batch=1000, buckets=2)

    attention = MECHANISMS[args.model](UNITS, scale=not args.no_scale)
    model = recurrent.build(len(SYMBOLS), attention, width=32, units=UNITS, dropout=0.0)
    budget = Budget(args.steps, minutes=np.inf, learning_rate=1e-2, warmup_steps=100)
    batches = batcher.endless(training, training, args.seed)
    metrics = train(model, batches, batcher.once(validation, validation), budget, run.checkpoint)

    decode = Decoder(model, START_ID, END_ID)

    def copy(source: tf.Tensor) -> dict[str, tf.Tensor]:
        return decode(source)._asdict()

    sources = tf.constant(pad(test))
    result = copy(sources)
    copies = [ids[: n - 1] for ids, n in zip(result["ids"].numpy(), result["lengths"], strict=True)]
    for row, copied in zip(test[:5], copies, strict=False):
        print(f"\n  {''.join(labels(row))}\n  {''.join(labels(copied))}")
    exact = np.mean([row == tuple(copied) for row, copied in zip(test, copies, strict=True)])
    print(f"\nCopied exactly: {exact:.1%} of {len(test)} held-out sequences.")

    if n := args.test_length:
        rows = np.array(draw(np.random.default_rng([args.seed, n]), [n] * LONG_TESTS), "int32")
        share = copied_right(decode(rows).ids, rows).all(axis=1).mean()
        print(f"Copied exactly: {share:.1%} of {LONG_TESTS} sequences of {n} letters.")
        metrics |= {"test_length": n, "exact_match_at_test_length": share}

    if attention:
        figure, _ = draw_alignment(decode, max(test, key=len), labels)
        save_figure(out / "alignment.png", figure)

    with atomic_write(out / "model.keras") as path:
        model.save(path)
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", copy, input_signature=[MATRIX])
    with atomic_write(out / "saved_model") as path:
        archive.write_out(str(path), verbose=False)

    reloaded = tf.saved_model.load(str(out / "saved_model"))
    if not np.array_equal(reloaded.serve(sources)["ids"], result["ids"]):
        sys.exit(
            "The reloaded SavedModel and the Keras model give different copies, so the export is "
            "faulty. Use model.keras instead."
        )
    print("The reloaded SavedModel gives the same copies.")
    run.finish({"model": args.model, "exact_match": exact, **metrics})


if __name__ == "__main__":
    process.run(main)
