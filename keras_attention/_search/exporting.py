"""What an export and the searches that it traces tell each other."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from keras_attention._backend.tensors import Tensor
from keras_attention._hooks.patching import holding


@dataclass
class Export:
    takes_strings: bool  # of which one may have no token, and must not fail the others
    ends: list[Tensor] = field(default_factory=list)
    beams: int = 1
    seed_generators: list[Any] = field(default_factory=list)


EXPORT: ContextVar[Export | None] = ContextVar("export", default=None)


@contextlib.contextmanager
def exporting(takes_strings: bool) -> Iterator[Export]:
    with holding(EXPORT, export := Export(takes_strings)):
        yield export


def tell_export(ends: tuple[Tensor, ...], beams: int = 1, seeds: Any = None) -> None:
    """Tells an export that is tracing this search what its result does not show."""
    if export := EXPORT.get():
        export.ends += ends
        export.beams = max(export.beams, beams)
        export.seed_generators += [] if seeds is None else [seeds]
