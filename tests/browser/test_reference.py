"""The built reference has every public method and field of the classes as Python sees them."""

import functools
import inspect
import re

import keras

from tests.released.signatures import MODULES

CLASSES = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if inspect.isclass(getattr(module, name))
}
# For each heading, its entry's text. For each class, the members that it leaves to other entries.
READ_PAGE = """() => {
  const entries = {}, inherited = {};
  let current;
  for (const x of document.querySelectorAll(".doc-heading, .inherited code")) {
    if (x.matches("h3")) inherited[current = x.id] = {};
    if (x.id) entries[x.id] = x.parentElement.textContent;
    else inherited[current][x.textContent] = x.closest("a")?.hash.slice(1) ?? "Keras";
  }
  return [entries, inherited];
}"""
source_of = functools.cache(inspect.getsource)


def listed_fields(cls):
    section = (cls.__doc__ or "").partition("Attributes:\n")[2].partition("\n\n")[0]
    indent = re.match(" *", section)[0]
    return re.findall(rf"^{indent}(\w+):", section, re.MULTILINE)


def members(cls):
    """Each with the nearest class of ours that defines it."""
    return {
        name: owner
        for owner in reversed(cls.__mro__)
        if owner.__module__.startswith("keras_attention")
        for name in (*vars(owner), *inspect.get_annotations(owner), *listed_fields(owner))
        if name == "__call__" or not name.startswith("_")
    }


def letters(text):
    return re.sub(r"\W", "", text)


def test_every_public_method_and_field_has_an_entry_or_a_link_to_one(tab, site):
    tab.goto((site / "reference.html").as_uri())
    entries, inherited = tab.evaluate(READ_PAGE)
    for name in ("Generator.__call__", "MultiHeadAttention.call", "SearchResult.lengths"):
        assert f"keras_attention.{name}" in entries
    for path, cls in CLASSES.items():
        for name, owner in members(cls).items():
            # A decorator may attach one of Keras's methods, which the class's source does not show.
            is_written = re.search(rf"^ +(def )?{name}\b", source_of(owner), re.MULTILINE)
            entry = inherited[path].get(name, f"{path}.{name}" if is_written else "Keras")
            member = getattr(owner, name, None)
            docstring = member.__doc__ if inspect.isroutine(member) else None
            if entry == "Keras":
                assert issubclass(cls, keras.Layer | keras.callbacks.Callback), (path, name)
                assert any(name in vars(x) for x in cls.__mro__ if x.__module__[:6] == "keras.")
                assert not docstring, (path, name)
            else:
                assert issubclass(cls, CLASSES[entry.removesuffix(f".{name}")])
                summary = (docstring or name).splitlines()[0]
                assert letters(summary) in letters(entries[entry]), entry
