"""Imports of the optional dependencies."""

import importlib
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    """Imports `module`, or says how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.split(".")[0].replace("_", "-")
        raise ImportError(
            f"This needs {package}, which could not be imported ({error}). Install it with "
            f'`pip install {package}`, or with `pip install ".[{extra}]"` in a clone of '
            "keras_attention."
        ) from error
