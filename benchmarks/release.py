"""This version beside release 0.2.0, which is taken from the clone's history."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measure
from benchmarks.attention import header, row
from benchmarks.cases import Case
from benchmarks.measure import in_process

RELEASE, ROUNDS = "6df3db3", 8
SIDES = ("0.2.0", "now")
CASES = [
    Case(64, 50, 256, additive=True),
    Case(1, 4096, 512, causal=True, backend="jax"),
    Case(1, 4096, 512, causal=True, window=256, backend="jax"),
]
SENTENCES, BATCH = 256, 64
LIKE_MULTI30K = {"vocabulary_size": 3967, "width": 128, "depth": 3, "quick": True}

Translator = tuple[dict[str, Any], list[np.ndarray] | None, list[np.ndarray]]


def use_package(folder: str) -> None:
    sys.path.insert(0, folder)
    import keras_attention

    if not keras_attention.__file__.startswith(folder):
        raise AssertionError(f"The package came from {keras_attention.__file__}.")


def untrained() -> Translator:
    """The model's sizes, no weights, and batches of sources. Every text runs to its limit."""
    sources = np.random.default_rng(0).integers(4, 3967, (SENTENCES, 15), "int32")
    return LIKE_MULTI30K, None, np.split(sources, SENTENCES // BATCH)


def trained(run: Path, text: Path) -> Translator:
    from ka_examples.data.batching import pad
    from ka_examples.data.lines import read_lines
    from ka_examples.serving.saved_model import load_parts

    model, tokenizer = load_parts(run, "--run")
    settings = json.loads((run / "run.json").read_bytes())["settings"]
    sizes = {name: settings[name] for name in LIKE_MULTI30K}
    ids = sorted(tokenizer.tokenize(read_lines(text, None)[:SENTENCES]).to_list(), key=len)
    batches = [pad(ids[i : i + BATCH]) for i in range(0, len(ids), BATCH)]
    return sizes | {"vocabulary_size": tokenizer.vocabulary_size}, model.get_weights(), batches


def load_beams(sizes: dict[str, Any], weights: Any, batches: list[np.ndarray]) -> list[Any]:
    import tensorflow as tf

    from ka_examples.models import decoding, transformer

    model, random = (
        transformer.build(**sizes, heads=4, dropout=0.0, scale=True),
        np.random.default_rng(0),
    )
    at_random = (random.normal(0, 0.06, x.shape) if x.ndim > 1 else x for x in model.get_weights())
    model.set_weights(weights or [*at_random])
    decode = decoding.Decoder(model, start_id=2, end_id=3, beam_size=4)
    search = tf.function(decode.__call__, [tf.TensorSpec((None, None), tf.int32)], autograph=False)
    measure.LOADED.clear()
    measure.LOADED["graph"] = lambda: [search(x).ids.numpy().tolist() for x in batches]
    return measure.LOADED["graph"]()


def report(name: str, modes: list[str], backend: str = "tensorflow") -> None:
    """Each side in its quicker mode. They take turns."""
    best = dict.fromkeys(SIDES, 1e9)
    for side, mode in [(side, mode) for side in SIDES for mode in modes] * ROUNDS:
        best[side] = in_process(side, measure.again, mode, best[side], backend=backend)
    before, now = best.values()
    print(row(name, f"{before:,.0f}", f"{now:,.0f}", f"{before / now:.2f}×"), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--run",
        nargs=2,
        type=Path,
        metavar=("FOLDER", "SENTENCES"),
        help="a Transformer from translate.py, and a text file for it (default: random weights)",
    )
    args = parser.parse_args()
    print(f"{measure.processor()}\n{header('work', '0.2.0, ms', 'now, ms', 'faster by')}")
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "keras_attention"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for backend in {case.backend for case in CASES}:
            in_process(SIDES[0], use_package, folder, backend=backend)
        for case in CASES:
            found = {
                x: in_process(x, measure.load, "ours", case, backend=case.backend) for x in SIDES
            }
            measure.check_same(case, {x: found[x]["XLA"].sample for x in SIDES})
            report(f"{case.layer}, {case.size}", [*found["now"]], case.backend)
        translator = in_process("now", trained, *args.run) if args.run else untrained()
        before, now = (in_process(side, load_beams, *translator) for side in SIDES)
        if before != now:
            raise AssertionError("The two versions give different translations.")
        report(f"beam search, {SENTENCES} sentences", ["graph"])


if __name__ == "__main__":
    main()
