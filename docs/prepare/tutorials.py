"""Makes a page of each file in `examples/tutorials/`, so that their text stands once."""

import ast
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[2]
TUTORIALS = sorted(ROOT.glob("examples/tutorials/*.py"))
RECORDS = ROOT / "docs/tutorials"


def cells_of(path: Path) -> Iterator[tuple[bool, str]]:
    """Whether each cell is code, and its text."""
    for cell in re.split("^# %%", path.read_text(encoding="utf-8"), flags=re.MULTILINE)[1:]:
        kind, _, text = cell.partition("\n")
        is_code = "[markdown]" not in kind
        yield is_code, text.strip() if is_code else re.sub("^# ?", "", text, flags=re.MULTILINE)


def fingerprint(path: Path) -> str:
    """Changes with the code, but not with the text, the comments or the version of Python."""
    code = "".join(text for is_code, text in cells_of(path) if is_code)
    return hashlib.sha256(re.sub(r"\s|# .*", "", code).encode()).hexdigest()[:16]


def page_of(path: Path) -> str:
    record = json.loads((RECORDS / f"{path.stem}.json").read_text(encoding="utf-8"))
    if record["code"] != fingerprint(path):
        command = f"python -m docs.prepare.record {path.relative_to(ROOT)}"
        raise SystemExit(f"{path.name} has changed since its output was recorded. Run `{command}`.")
    parts, printed = [], iter(record["printed"])
    for is_code, text in cells_of(path):
        parts.append(f"```python\n{text}\n```" if is_code else text)
        if is_code and (lines := next(printed)):
            parts.append("\n".join(["``` { .text .printed .no-copy }", *lines, "```"]))
        if is_code and shows_a_picture(text):
            parts.append(f"![What this code shows]({path.stem}.png)")
    parts.insert(1, f"[Download `{path.name}`]({path.name}){{ download={path.name} }}")
    return "\n\n".join(parts)


def shows_a_picture(code: str) -> bool:
    """Whether the cell ends in a bare name, which a notebook shows."""
    last = ast.parse(code).body[-1]
    return isinstance(last, ast.Expr) and isinstance(last.value, ast.Name)
