"""Expands each `::: name` in `reference.md`, so that a class comes with its methods and fields.

Each gets an entry of its own. One that a base class describes is named in a line that links there.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

PACKAGE = "keras_attention"
PAGE = Path(__file__).parents[1] / "reference.md"
LISTED = re.compile(rf"^::: {PACKAGE}\.(.*)", re.MULTILINE)
# What Keras calls by itself, and describes in its own manual.
OF_KERAS = """__call__ add_weight build build_from_config compute_mask compute_output_shape
compute_output_spec dtype_policy from_config get_build_config get_config
on_epoch_end on_train_begin"""


def expanded(markdown: str) -> str:
    package = griffe.load(PACKAGE, search_paths=[Path(__file__).parents[2]])
    public = {package[name].canonical_path: name for name in LISTED.findall(markdown)}
    return LISTED.sub(lambda x: "\n\n".join(entries(x[1], package[x[1]], public)), markdown)


def entries(name: str, thing: Any, public: dict[str, str]) -> Iterator[str]:
    """`public` has the name of everything in the reference, by where it is defined."""
    yield entry(name, f"ka.{name}", level=3)
    if not thing.is_class:
        return
    own, elsewhere = [], dict[str, list[str]]()
    for member in members(thing):
        home = home_of(member, thing, public)
        if home is None:
            elsewhere.setdefault("Keras", []).append(f"`{member}`")
        elif home == name:
            own.append(member)
        else:
            link = f"[`{member}`](#{PACKAGE}.{home}.{member})"
            elsewhere.setdefault(f"`{home}`", []).append(link)
    for home, names in elsewhere.items():
        yield f"As in {home}: {', '.join(names)}.\n{{ .inherited }}"
    for member in own:
        yield entry(f"{name}.{member}", f"{thing.name}.{member}", level=4)
        if thing[member].is_attribute and not thing[member].docstring:
            yield attributes_of(thing).get(member) or comment_on(thing[member])


def entry(name: str, heading: str, level: int) -> str:
    options = {"heading": heading, "heading_level": level, "toc_label": name.rpartition(".")[2]}
    return f"::: {PACKAGE}.{name}\n    options: {json.dumps(options)}"


def members(cls: Any) -> list[str]:
    """The public ones. What a constructor sets on `self` counts if `Attributes:` lists it."""
    return [
        name
        for owner in (cls, *cls.mro())
        for name, member in owner.members.items()
        if (name == "__call__" or not name.startswith("_"))
        and member.canonical_path == cls[name].canonical_path
        and (name in attributes_of(cls) or not is_set_on_self(member))
    ]


def is_set_on_self(member: Any) -> bool:
    is_declared = not member.is_attribute or {"class-attribute", "property"} & member.labels
    return not is_declared and "self." in member.lines[0].partition("#")[0]


def home_of(member: str, cls: Any, public: dict[str, str]) -> str | None:
    """The class under which a member is described, or None if Keras describes it."""
    owners = [x for x in (cls, *cls.mro()) if member in x.members]
    described = [x for x in owners if x.members[member].docstring]
    bases = [getattr(base, "canonical_path", base) for x in (cls, *cls.mro()) for base in x.bases]
    if not described and member in OF_KERAS.split() and any(x.startswith("keras.") for x in bases):
        return None
    # A private base has no entry, so its member goes to the first public class that inherits it.
    owner = (described or owners[-1:])[0].canonical_path
    heirs = [x for x in (cls, *cls.mro()) if owner in {y.canonical_path for y in (x, *x.mro())}]
    return [public[x.canonical_path] for x in heirs if x.canonical_path in public][-1]


def attributes_of(cls: Any) -> dict[str, str]:
    """The descriptions under `Attributes:` in the class's docstring."""
    sections = cls.docstring.parse("google", warnings=False)
    return {
        x.name: x.description for part in sections if part.kind == "attributes" for x in part.value
    }


def comment_on(field: Any) -> str:
    return str(field.lines[0].partition("  # ")[2])
