"""Figures that need no screen, of which pyplot does not know, and which show in a notebook."""

import functools
import io
from typing import Any

import numpy as np

from keras_attention._backend.extras import import_extra


def new_axes(inches: tuple[float, float], rows: int = 1, columns: int = 1, count: int = 1) -> Any:
    figure = import_extra("matplotlib.figure", "plot").Figure(inches, layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for result in (figure, *axes):
        result._repr_png_ = functools.partial(as_png, figure)
    return axes


def as_png(figure: Any) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def largest(weights: np.ndarray) -> float:
    """The top of the colour scale. Not 1: over 50 keys, most weights would all look white."""
    return float(np.max(weights, initial=0, where=np.isfinite(weights))) or 1.0
