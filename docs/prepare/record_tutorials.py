"""Runs tutorials, and keeps what they print and draw. `make docs` has no time to train them.

python -m docs.prepare.record_tutorials examples/tutorials/*.py
"""

import contextlib
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from docs.prepare.tutorials import RECORDS, cells_of, fingerprint


def photograph(page: Path, picture: Path) -> None:
    """A page of `view`, with one of its last tokens chosen."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 800, "height": 560})
        tab.goto(page.as_uri())
        tab.locator("#queries button").nth(-3).click()
        tab.screenshot(path=picture)


def lines_printed(code: str, names: dict[str, object]) -> list[str]:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, names)
    return printed.getvalue().splitlines()


def record(tutorial: Path) -> None:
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


if __name__ == "__main__":
    for path in sys.argv[1:]:
        record(Path(path).resolve())
