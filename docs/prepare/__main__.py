"""Writes the site's sources, so that the site builder needs no code of ours but `docstrings.py`.

    python -m docs.prepare build/docs

The links in the manual are written for the repository. Here they become those of the site.
"""

import re
import shutil
import sys
from pathlib import Path

from docs.prepare import offline_search, reference, tutorials

ROOT = Path(__file__).parents[2]
LINKS = {
    r"docs/": "",
    r"(?:\.\./)?CHANGELOG\.md": "changelog.md",
    r"LICENSE": "LICENSE.txt",
    r"\.\./examples/tutorials/(\w+)\.py": r"tutorials/\1.md",
}


def with_the_site_s_links(page: Path) -> str:
    text = page.read_text(encoding="utf-8")
    for in_repository, on_site in LINKS.items():
        text = re.sub(rf"\]\({in_repository}", f"]({on_site}", text)
    return text


def prepare(folder: Path) -> None:
    shutil.copytree(ROOT / "docs", folder, ignore=shutil.ignore_patterns("prepare", "*.json"))
    shutil.copy(ROOT / "LICENSE", folder / "LICENSE.txt")
    pages = {x.name: x for x in ROOT.glob("docs/*.md")}
    pages |= {"index.md": ROOT / "README.md", "changelog.md": ROOT / "CHANGELOG.md"}
    files = {name: with_the_site_s_links(page) for name, page in pages.items()}
    files["reference.md"] = reference.expanded(files["reference.md"])
    files["in-place-of-iframe-worker.js"] = offline_search.script()
    for path in tutorials.TUTORIALS:
        shutil.copy(path, folder / "tutorials")
        files[f"tutorials/{path.stem}.md"] = tutorials.page_of(path)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    (destination,) = sys.argv[1:]
    prepare(Path(destination))
