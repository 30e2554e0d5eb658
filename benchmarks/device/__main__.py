"""Checks the package on the accelerator that it finds, or else on the CPU, and prints a table.

Set KERAS_BACKEND to choose among several backends.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cases import BACKENDS
from benchmarks.device.report import Row, header

ROOT = Path(__file__).parents[2]
SCRIPTS = {
    "copy_task.py": ["--length=4", "--steps=20"],
    "translate.py": ["--minutes=0.1", "--beam-size=2"],
}
NEEDED_BY_SCRIPTS = ("tensorflow_text", "sentencepiece", "matplotlib", "filelock", "sacrebleu")
NAMES_THE_DEVICE = """
import keras
from keras_attention._backend.devices import device_of
print(device_of(keras.ops.zeros(1)))
"""


def python(
    backend: str, *arguments: object, quiet: bool = True
) -> subprocess.CompletedProcess[str]:
    """Each part has a process of its own, as a backend keeps all the memory of a GPU."""
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    settings = {"KERAS_BACKEND": backend, "PYTHONPATH": paths, "TF_CPP_MIN_LOG_LEVEL": "3"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | settings, capture_output=quiet, text=True)


def choose_backend() -> str:
    if chosen := os.environ.get("KERAS_BACKEND"):
        return chosen
    installed = [name for name in BACKENDS if importlib.util.find_spec(name)]
    if not installed:
        sys.exit("Keras has no backend here. Install TensorFlow, JAX or PyTorch.")
    devices = ((name, python(name, "-c", NAMES_THE_DEVICE).stdout.strip()) for name in installed)
    return next((name for name, device in devices if device not in ("", "cpu")), installed[0])


def script_rows() -> Iterator[Row]:
    if missing := [
        x for x in ("tensorflow", *NEEDED_BY_SCRIPTS) if not importlib.util.find_spec(x)
    ]:
        yield Row("scripts", "all", f"not run: {', '.join(missing)} not installed", None)
        return
    for name, flags in SCRIPTS.items():
        with tempfile.TemporaryDirectory() as folder:
            ran = python("tensorflow", ROOT / "examples" / name, *flags, f"--out={folder}/run")
        error = "".join(ran.stderr.strip().splitlines()[-1:])
        result = error if ran.returncode else "trains, decodes and saves"
        yield Row("script", f"`{name} {' '.join(flags)}`", result, not ran.returncode)


def main() -> None:
    began = time.perf_counter()
    failed = python(choose_backend(), "-m", "benchmarks.device.checks", quiet=False).returncode != 0
    print("\n" + header())
    for row in script_rows():
        print(row, flush=True)
        failed |= row.passed is False
    verdict = "Some rows failed" if failed else "No row failed"
    print(f"\n{verdict}. It took {time.perf_counter() - began:.0f} s.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
