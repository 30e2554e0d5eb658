"""All that the example scripts share. A script imports this package before any other."""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def silenced_stderr() -> Iterator[None]:
    """For code of TensorFlow's that logs at any log level, as its import does."""
    terminal = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)


# Python looks for modules in a script's folder first, where each script would hide the package of
# its name: pandas, which Keras imports, tries `import bottleneck`. This package is found already.
SCRIPTS = Path(__file__).resolve().parent.parent
sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != SCRIPTS]
# TensorFlow reads this once, on import.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
with silenced_stderr():
    import tensorflow  # noqa: F401
# A console that cannot show a sample must not end the run.
if isinstance(sys.stdout, io.TextIOWrapper):
    sys.stdout.reconfigure(errors="backslashreplace")
# A GRU obeys its mask, but warns that it does not hand it on.
warnings.filterwarnings("ignore", r"Layer .* \(of type (GRU|Bidirectional)\) was passed an input")
