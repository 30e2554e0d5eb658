"""Imports between the folders of `ka_examples` run one way."""

import ast

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "examples/ka_examples"
# A folder may import from those before it.
FOLDERS = ["data", "models", "training", "serving", "cli", "experiments"]


def imported_folders(source):
    """Relative imports are not followed, so they count as the unknown folder "."."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            if node.level:
                yield "."
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    yield from (x for x in FOLDERS for name in names if name.startswith(f"ka_examples.{x}"))


def test_every_module_is_in_one_of_the_folders():
    tops = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert tops == {"__init__.py", *FOLDERS}


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_from_those_before_it(folder):
    allowed = FOLDERS[: FOLDERS.index(folder) + 1]
    for path in (PACKAGE / folder).rglob("*.py"):
        assert {*imported_folders(path.read_text(encoding="utf-8"))} <= {*allowed}, path


@pytest.mark.parametrize(
    ("source", "folder"),
    [
        ("import ka_examples.cli.flags", "cli"),
        ("from ka_examples import cli", "cli"),
        ("def late():\n    from ka_examples.cli.runs import Run", "cli"),
        ("from ..cli import flags", "."),
    ],
)
def test_every_form_of_import_is_noticed(source, folder):
    assert [*imported_folders(source)] == [folder]
