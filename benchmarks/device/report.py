"""The rows of the table, in Markdown."""

from typing import NamedTuple


class Row(NamedTuple):
    check: str
    case: str
    result: str
    passed: bool | None  # None for what is only measured, or was not run

    def __str__(self) -> str:
        verdict = {True: "ok", False: "**FAILED**", None: ""}[self.passed]
        return f"| {self.check} | {self.case} | {self.result.replace('|', '/')} | {verdict} |"


def header() -> str:
    return "| check | case | result | |\n| --- | --- | --- | --- |"
