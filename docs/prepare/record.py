"""Runs tutorials or the README, and keeps what they print and draw. `make docs` trains nothing.

python -m docs.prepare.record README.md examples/tutorials/*.py
"""

import contextlib
import io
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import keras
from playwright.sync_api import sync_playwright

from docs.prepare.tutorials import RECORDS, ROOT, cells_of, fingerprint


def photograph(page: Path, picture: Path, head: int = 0) -> None:
    """A page of `view`, with a head enlarged and one of its last tokens chosen."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 800, "height": 560})
        tab.goto(page.as_uri())
        tab.locator("nav canvas").nth(head).click()
        tab.locator("#queries button").nth(-3).click()
        tab.screenshot(path=picture)


def lines_printed(code: str, names: dict[str, object]) -> list[str]:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, names)
    return printed.getvalue().splitlines()


def record_tutorial(tutorial: Path) -> None:
    names: dict[str, object] = {"__name__": "__main__"}
    picture = RECORDS / f"{tutorial.stem}.png"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        printed = [lines_printed(text, names) for is_code, text in cells_of(tutorial) if is_code]
        (written,) = (x for x in Path(folder).iterdir() if x.suffix in (".png", ".html"))
        if written.suffix == ".html":
            photograph(written, picture)
        else:
            shutil.copy(written, picture)
    content = json.dumps({"code": fingerprint(tutorial), "printed": printed}, indent=2)
    picture.with_suffix(".json").write_text(content + "\n", encoding="utf-8")


def record_readme(readme: Path) -> None:
    code = re.findall(r"```python\n(.*?)```", readme.read_text(encoding="utf-8"), re.DOTALL)
    keras.utils.set_random_seed(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        lines_printed("".join(code), {})
        photograph(Path(folder, "attention.html"), ROOT / "docs/images/translator.png", head=-1)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        (record_readme if path.suffix == ".md" else record_tutorial)(path.resolve())
