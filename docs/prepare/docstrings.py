"""Changes what the reference shows of the source: defaults become values, and examples programs."""

import doctest
import re
import textwrap
from typing import Any

import griffe

from docs.prepare.reference import LISTED, PACKAGE, PAGE

# What the examples in the docstrings assume, by the name that it defines.
IMPORTS = {
    "keras": "import keras",
    "np": "import numpy as np",
    "tf": "import tensorflow as tf",
    "ka": "import keras_attention as ka",
}


class ForReaders(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        if pkg.name != PACKAGE:
            return
        for name in LISTED.findall(PAGE.read_text(encoding="utf-8")):
            for thing in (pkg[name], *pkg[name].members.values()):
                if thing.is_function:
                    show_defaults_as_values(thing)
                if thing.docstring:
                    thing.docstring.value = with_a_program(thing.docstring.value)


def show_defaults_as_values(function: griffe.Function) -> None:
    for parameter in function.parameters:
        if isinstance(default := parameter.default, griffe.ExprName) and default.name.isupper():
            parameter.default = repr(griffe.dynamic_import(default.canonical_path))


def with_a_program(docstring: str) -> str:
    """The example gets its imports and loses its prompts. Its results become comments."""
    before, heading, session = docstring.partition("Examples:\n")
    examples = doctest.DocTestParser().get_examples(session)
    if not examples:
        return docstring
    code = "".join(x.source + textwrap.indent(x.want, "# ") for x in examples)
    imports = "".join(f"{line}\n" for x, line in IMPORTS.items() if re.search(rf"\b{x}\.", code))
    return before + heading + textwrap.indent(f"```python\n{imports}\n{code}```", "    ")
