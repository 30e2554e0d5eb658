"""Times greedy generation by each engine, in turns. `make bench` builds their environments."""

import argparse
import contextlib
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.attention import header, row
from benchmarks.engines.sides import ENGINES, NEW_TOKENS
from benchmarks.measure import processor, seconds_of

# Each with its number of weights.
MODELS = {"distilbert/distilgpt2": 81_912_576, "HuggingFaceTB/SmolLM2-135M-Instruct": 134_515_008}
BATCHES, PROMPT, ROUNDS = (1, 8), 16, 3
ENVIRONMENTS = {
    "keras-hub": ".venv-colab",
    "transformers": ".venv-engines",
    "CTranslate2": ".venv-engines",
}


def launch(engine: str, model: str) -> subprocess.Popen[str]:
    folder = ENVIRONMENTS.get(engine.removesuffix(", int8"))
    python = Path(folder, "bin", "python") if folder else sys.executable
    command = [python, "-m", "benchmarks.engines.sides", engine, model]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(process: Any, batch: int) -> dict[str, Any]:
    prompts = np.random.default_rng(0).integers(1000, 20_000, (batch, PROMPT)).tolist()
    print(json.dumps(prompts), file=process.stdin, flush=True)
    return dict(json.loads(process.stdout.readline()))


def bytes_a_second() -> float:
    """How fast NumPy reads a matrix that fits in no cache of the processor."""
    matrix, vector = np.ones((2**17, 1024), "float32"), np.ones(1024, "float32")
    return matrix.nbytes / min(seconds_of(lambda: matrix @ vector) for _ in range(10))


def compare(model: str, engines: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        processes, first, rates = {}, {}, dict[str, list[float]]()
        for engine in engines:  # one by one, so that no first call runs beside another's loading
            processes[engine] = stack.enter_context(launch(engine, model))
            first[engine] = ask(processes[engine], BATCHES[0])
        for batch in BATCHES:
            turns = [{x: ask(processes[x], batch) for x in engines} for _ in range(ROUNDS)]
            for engine, answer in turns[0].items():
                if "int8" not in engine and answer["ids"] != turns[0][engines[0]]["ids"]:
                    raise AssertionError(f"{engine} gives another text than {engines[0]}.")
                seconds = min(turn[engine]["call"] for turn in turns)
                rates.setdefault(engine, []).append(batch * NEW_TOKENS / seconds)
    print(header(model, *(f"batch {n}" for n in BATCHES), "start, s", "first call, s"))
    for engine, own in rates.items():
        pairs = zip(own, rates[engines[0]], strict=True)
        cells = (f"{rate:.1f} (ours is {ours / rate:.2f}×)" for rate, ours in pairs)
        print(row(engine, *cells, *(f"{first[engine][x]:.1f}" for x in ("start", "call"))))
    limit = bytes_a_second() / (4 * MODELS[model])
    print(f"Reading every weight once, in float32, allows {limit:.0f} at batch 1.\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=[*ENGINES])
    args = parser.parse_args()
    print(f"Tokens a second, on {processor()}.\n")
    for model in args.models:
        compare(model, args.engines)


if __name__ == "__main__":
    main()
