"""The rows that one backend gives: its kernels, `Generator`, and speed beside Keras."""

import functools
import itertools
import logging
import platform
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any
from unittest import mock

import keras
import numpy as np
from keras import layers, ops

import keras_attention as ka
from benchmarks import modes
from benchmarks.cases import TABLE, Case
from benchmarks.device import exact
from benchmarks.device.report import Row, header
from benchmarks.device.timing import quickest
from benchmarks.measure import processor
from keras_attention._backend.devices import device_of, device_rounding
from keras_attention._core import kernels

BACKEND = keras.backend.backend()
LENGTH, WINDOW = 301, 40  # more than one tile, and odd, which some fused kernels refuse
# The largest error allowed, over the largest number.
ALLOWED = {"float32": 1e-4, "mixed_float16": 1e-2, "mixed_bfloat16": 6e-2}
PATTERNS = ("no mask", "causal", "padding and an empty row", "causal window", "additive, padding")

Check = Callable[[], tuple[str, bool | None]]


def to_array(x: Any) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(ops.cast(x, "float32")), "float64")


def noting(kernel: kernels.Kernel, used: set[str]) -> kernels.Kernel:
    def run(*arguments: Any) -> Any:
        used.add(kernel.name)
        return kernel.run(*arguments)

    return kernel._replace(run=run)


def kernel(pattern: str, implementation: str, dtype: str) -> tuple[str, bool]:
    random, is_additive = np.random.default_rng(0), "additive" in pattern
    x = 0.5 * random.standard_normal((3, 1 if is_additive else 2, LENGTH, 64), "float32")
    back = np.subtract.outer(np.arange(LENGTH), np.arange(LENGTH))
    real = np.arange(LENGTH) < np.array([[LENGTH], [LENGTH // 3], [0]])
    window, given = WINDOW if "window" in pattern else None, dict[str, Any]()
    allowed = np.abs(back) < (window or LENGTH)
    if "causal" in pattern:
        given["use_causal_mask"], allowed = True, allowed & (back >= 0)
    if "padding" in pattern:
        given["value_mask"], allowed = real, allowed & real[:, None, None]
    options: dict[str, Any] = {"implementation": implementation, "dtype": dtype}
    layer: Any = ka.ScaledDotProductAttention(sliding_window=window, **options)
    if is_additive:
        layer, x = ka.BahdanauAttention(16, **options), x[:, 0]
    layer.build(x.shape, x.shape)
    if is_additive:
        weights = [to_array(w) for w in layer.weights]
        expected = exact.additive(x.astype(float), allowed[:, 0], weights)
    else:
        expected = exact.dot_product(x.astype(float), allowed)

    case = Case(3, LENGTH, 64, dtype=dtype, backend=BACKEND)
    ways = modes.BY_BACKEND[BACKEND](
        case, lambda x: layer(x, x, **given), ops.convert_to_tensor(x), []
    )
    used: set[str] = set()
    with mock.patch.object(kernels, "KERNELS", [noting(x, used) for x in kernels.KERNELS]):
        results = [work() for work in ways.values()]
    errors = [
        np.abs(to_array(found) - wanted).max() / np.abs(wanted).max()
        for result in results
        for found, wanted in zip(result, expected, strict=True)
    ]
    error, most = np.max(errors), max(ALLOWED[dtype], device_rounding())
    how = f"{''.join(used) or 'plain'} kernel; {', '.join(ways)}"
    return f"error {error:.0e} of {most:.0e} allowed; {how}", bool(error <= most)


def generation(mixer: str) -> tuple[str, bool]:
    """Against one whole pass over the text that it made."""
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(96, 64, embeddings_initializer="he_normal", mask_zero=True)(ids)
    for _ in range(2):
        if mixer == "Keras's GRU":
            y = layers.GRU(64, return_sequences=True)(x)
        elif mixer == "Keras's attention":
            y = layers.MultiHeadAttention(2, 32)(x, x, use_causal_mask=True)
        else:
            y = ka.MultiHeadAttention(2, 32, rotary_base=100.0)(x, x, use_causal_mask=True)
        x = layers.LayerNormalization()(layers.Add()([x, y]))
    model = keras.Model(ids, layers.Dense(96)(x))
    generator, lines = ka.Generator(model, None, pad_id=0, suppress_ids=[0]), list[str]()
    prompts = [[1], [1, 5, 9]]
    texts, _, scores = map(to_array, generator([[1, 0, 0], prompts[1]], 20))
    error = 0.0
    for prompt, text, score in zip(prompts, texts.astype("int32"), scores, strict=True):
        log_probs = to_array(ops.log_softmax(model(np.array([[*prompt, *text[:-1]]]))))[0, -20:]
        error = max(error, abs(log_probs[np.arange(20), text].sum() / score - 1))
    generator.summary(print_fn=lines.append)
    cached = sum(way in line for line in lines[0].splitlines() for way in ("from a cache", "state"))
    is_right = cached == 2 and "without a cache" not in lines[0] and error < 1e-2
    return f"{cached} of 2 layers cached, score off by {error:.0e}", is_right


def speed(case: Case) -> tuple[str, None]:
    ours, theirs = quickest(case, ["ours", "Keras"])
    return f"{ours:,.2f} ms, Keras {theirs:,.2f} ms: {theirs / ours:.2f}×", None


def checks() -> Iterator[tuple[str, str, Check]]:
    for choice in itertools.product(PATTERNS, ("plain", "tiled"), ALLOWED):
        yield "against float64", ", ".join(choice), functools.partial(kernel, *choice)
    for mixer in ("our attention", "Keras's attention", "Keras's GRU"):
        yield "`Generator`", mixer, functools.partial(generation, mixer)
    cases = TABLE[:5]
    if device_of(ops.zeros(1)) != "cpu":
        cases += [case._replace(dtype="mixed_bfloat16") for case in TABLE[1:4]]
    for case in cases:
        yield (
            "speed",
            f"{case.layer}, {case.size}",
            functools.partial(speed, case._replace(backend=BACKEND)),
        )


def machine() -> str:
    device = device_of(ops.zeros(1))
    if device in ("gpu", "cuda") and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        device = subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
    return (
        f"keras_attention {ka.__version__}, Keras {keras.__version__}, {BACKEND} "
        f"{import_module(BACKEND).__version__}, Python {platform.python_version()}. "
        f"Device: {device}. Host: {processor()}."
    )


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", r"Layer .* \(of type GRU\) was passed an input")
    keras.utils.set_random_seed(0)
    print(f"{machine()}\n\n{header()}")
    failed = False
    for name, case, check in checks():
        try:
            row = Row(name, case, *check())
        except Exception as error:  # one row's failure must not cost the report the others
            row = Row(
                name, case, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}", False
            )
        print(row, flush=True)
        failed |= row.passed is False
    sys.exit(failed)


if __name__ == "__main__":
    main()
