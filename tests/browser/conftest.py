import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import sync_playwright

from tests.helpers import ROOT


@pytest.fixture(scope="session")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "These tests need Chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def tab(browser):
    """As large as a notebook's cell. An error in a script fails the test, as does any request."""
    tab, trouble = browser.new_page(offline=True, viewport={"width": 760, "height": 640}), []
    tab.on("pageerror", trouble.append)
    tab.on("request", lambda x: x.url.startswith(("file:", "blob:")) or trouble.append(x.url))
    yield tab
    tab.close()
    assert trouble == []


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """Zensical builds only beside its settings, so they are copied."""
    folder = tmp_path_factory.mktemp("site")
    settings = shutil.copy(ROOT / "mkdocs.yml", folder)
    for command in (["docs.prepare", folder / "build/docs"], ["zensical", "build", "-f", settings]):
        subprocess.run([sys.executable, "-m", *command], cwd=ROOT, check=True)
    return folder / "site"
