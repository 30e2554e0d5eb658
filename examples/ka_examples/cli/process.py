"""Settings and checks that belong to a script's process, and never to a library."""

import ctypes
import importlib.util
import os
import platform
import signal
import sys
from collections.abc import Callable


def run(main: Callable[[], None]) -> None:
    keep_freed_memory()
    try:
        main()
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def keep_freed_memory() -> None:
    """Stops glibc from handing large buffers back, only to fault them in again at the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_max, arena_max = -1, -2, -4, -8
        # One arena, because a thread's own cannot hold a buffer of more than 64 MB.
        options = {trim_threshold: 2**31 - 1, top_pad: 2**26, mmap_max: 0, arena_max: 1}
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def halve_threads() -> None:
    """For a step that runs as two halves. It counts only before TensorFlow's first operation."""
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(max(1, (os.cpu_count() or 1) // 2)))


def require(*modules: str, extra: str = "examples") -> None:
    """Stops now, and not after training, if an optional dependency is missing."""
    missing = [name.replace("_", "-") for name in modules if not importlib.util.find_spec(name)]
    if missing:
        sys.exit(
            f"This script needs {', '.join(missing)}. In a clone of keras_attention, run "
            f'`pip install ".[{extra}]"`.'
        )
