"""The built reference shows the public names as Python sees them, with examples to copy."""

import doctest
import functools
import inspect
import re

import keras

import keras_attention as ka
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
            is_written = re.search(rf"^ +(def |\w+ = )?{name}\b", source_of(owner), re.MULTILINE)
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


def test_a_default_is_shown_as_its_value(tab, site):
    tab.goto((site / "reference.html").as_uri())
    shown = "".join(tab.locator(".doc-signature").all_text_contents())
    default = inspect.signature(ka.MultiHeadAttention).parameters["qk_norm_epsilon"].default
    assert f"qk_norm_epsilon={default}," in shown
    assert re.findall(r"=[A-Z_]{2,}", tab.locator("article").text_content()) == []


def test_a_copied_example_runs_by_itself(tab, site, tmp_path, monkeypatch):
    """`test_docs.py` runs every docstring's example. These need all four imports between them."""
    monkeypatch.chdir(tmp_path)
    tab.goto((site / "reference.html").as_uri())
    assert ">>>" not in tab.locator("article").text_content()
    tab.evaluate("document.querySelector('article').append(document.createElement('textarea'))")
    editor = tab.locator("article textarea")
    for public in (ka.AttentionBase, ka.Generator, ka.text.export_generator):
        name = f"{'text.' * inspect.isfunction(public)}{public.__name__}"
        entry = tab.locator(f"[id='keras_attention.{name}'] ~ .doc-contents")
        entry.locator(".highlight").last.get_by_title("Copy").click()
        editor.fill("")
        editor.press("Control+v")
        code = editor.input_value()
        examples = doctest.DocTestParser().get_examples(public.__doc__)
        assert all(x.source.strip() in code for x in examples)
        exec(code, {"__name__": "pasted"})
