"""Runs tutorials, and keeps their pictures for the site. `make docs` has no time to train them.

python docs/hooks/draw_tutorials.py examples/tutorials/*.py
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

PICTURES = Path(__file__).parents[1] / "images/tutorials"


def photograph(page: Path, picture: Path) -> None:
    """A page of `view`, with one of its last tokens chosen."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 800, "height": 560})
        tab.goto(page.as_uri())
        tab.locator("#queries button").nth(-3).click()
        tab.screenshot(path=picture)


def draw(tutorial: Path) -> None:
    picture = PICTURES / f"{tutorial.stem}.png"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, tutorial.resolve()], cwd=folder, check=True)
        (written,) = (x for x in Path(folder).iterdir() if x.suffix in (".png", ".html"))
        if written.suffix == ".html":
            photograph(written, picture)
        else:
            shutil.copy(written, picture)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        draw(Path(path))
