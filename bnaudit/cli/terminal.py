"""Printing. Users' text is never read as markup. Import this inside a command."""

import json
import sys
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from bnaudit.wording import printable

VERDICT_STYLES = {"sound": "green", "lossy": "yellow", "wrong": "bold red", "crashed": "bold magenta"}
VERDICT_STYLES |= {"accurate": "green", "degraded": "yellow", "broken": "bold red"}
_HIGHLIGHTS = {
    "(?m)^PASS": "bold green",
    "(?m)^FAIL": "bold red",
    "(?m)^INCONCLUSIVE": "bold yellow",
    r"(?m)^\d+\. .*": "bold",
}


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(
        file=stream, markup=False, emoji=False, highlight=False, width=None if stream.isatty() else 120
    )


def text(content: object, style: str = "") -> Text:
    return Text(printable(str(content)), style)


def verdict(name: str, suffix: str = "") -> Text:
    return text(name + suffix, VERDICT_STYLES.get(name, "dim"))


def say(*parts: str | Text, stderr: bool = False) -> None:
    """One line, unwrapped, so that paths and commands can be copied."""
    console(stderr=stderr).print(
        Text.assemble(*(text(p) if isinstance(p, str) else p for p in parts)), soft_wrap=True
    )


def show(screen: str) -> None:
    """Text that is already laid out, with its outcome and its defects' headings made to stand out."""
    styled = text(screen)
    for pattern, style in _HIGHLIGHTS.items():
        styled.highlight_regex(pattern, style)
    console().print(styled, soft_wrap=True)


def table(*columns: str, right_from: int | None = None) -> Table:
    made = Table(box=None, pad_edge=False, header_style="bold")
    for index, column in enumerate(columns):
        made.add_column(
            text(column),
            justify="right" if right_from is not None and index >= right_from else "left",
            overflow="fold",
        )
    return made


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))
