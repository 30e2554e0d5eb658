"""Makes a page of each file in `examples/tutorials/`, so that their text stands once."""

import ast
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

TUTORIALS = Path(__file__).parents[2] / "examples/tutorials"


def on_files(files: Files, config: MkDocsConfig) -> None:
    for path in sorted(TUTORIALS.glob("*.py")):
        files.append(File.generated(config, f"tutorials/{path.stem}.md", content=page_of(path)))
        files.append(File.generated(config, f"tutorials/{path.name}", abs_src_path=str(path)))


def page_of(path: Path) -> str:
    parts = []
    for cell in re.split("^# %%", path.read_text(encoding="utf-8"), flags=re.MULTILINE)[1:]:
        kind, _, text = cell.partition("\n")
        if "[markdown]" in kind:
            parts.append(re.sub("^# ?", "", text, flags=re.MULTILINE))
            continue
        parts.append(f"```python\n{text.strip()}\n```")
        if shows_a_picture(text):
            parts.append(f"![What this code shows](../images/tutorials/{path.stem}.png)")
    parts.insert(1, f"[Download `{path.name}`]({path.name}){{ download={path.name} }}")
    return "\n\n".join(parts)


def shows_a_picture(code: str) -> bool:
    """Whether the cell ends in a bare name, which a notebook shows."""
    last = ast.parse(code).body[-1]
    return isinstance(last, ast.Expr) and isinstance(last.value, ast.Name)
