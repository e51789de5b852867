"""Tables and lists for a terminal and for Markdown, in which users' text stays text."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from pytest_hwmatrix._model.codec import Json, encode
from pytest_hwmatrix._model.words import one_line, printable

LIST_LIMIT = 20
#: Follows a list that is cut short.
WHERE_ALL_ARE = "--out=PATH.html or .json has all"
# GitHub refuses a summary of more than 1 MiB.
_MARKDOWN_LIMIT = 100
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# Also what would become a link, a mention, an emoji or a formula.
_SPECIAL = re.compile(
    r"[&<>\\`*\[\]|~#@$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<!:):(?=\w+:(?!:))|(?<=www)\.|^[-+]|(?<=^\d)[.)]"
)


def _inert(line: str) -> str:
    """CI systems obey a line that starts with `::`, and `##[` anywhere."""
    return re.sub(r"^(\s*)::", r"\1\\::", line).replace("##[", "##\\[").replace("##vso[", "##vso\\[")


def grid(rows: Iterable[Sequence[object]], headings: Sequence[str]) -> list[str]:
    from tabulate import tabulate

    cells = [[printable(str(cell)) for cell in row] for row in rows]
    return [_inert(line.rstrip()) for line in tabulate(cells, headings, disable_numparse=True).splitlines()]


def counts(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """A label and numbers in each row. Importing tabulate for this would be a third of a warm run's overhead."""
    cells = [[printable(str(cell)) for cell in row] for row in (headings, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return [_inert("  ".join([label.ljust(first), *map(str.rjust, numbers, widths)])) for label, *numbers in cells]


def section(title: str, lines: Sequence[str], limit: int | None = LIST_LIMIT, more: str = "-v shows all") -> list[str]:
    if not lines:
        return []
    rest = [f"  ... and {len(lines) - limit} more ({more})"] if limit is not None and len(lines) > limit else []
    return ["", _inert(printable(f"{title}:")), *(_inert(f"  {printable(line)}") for line in lines[:limit]), *rest]


def escaped(value: object) -> str:
    return _SPECIAL.sub(lambda match: _ENTITIES.get(match[0], "\\" + match[0]), printable(one_line(str(value), 600)))


def warning(text: str) -> str:
    return f"> **{escaped(text)}**"


def document(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def line(cells: Iterable[object]) -> str:
        return f"| {' | '.join(str(cell) if isinstance(cell, int) else escaped(cell) for cell in cells)} |"

    if not rows:
        return ""
    rule = "|" + "".join("--:|" if isinstance(cell, int) else "---|" for cell in rows[0])
    return "\n".join([line(headings), rule, *map(line, rows[:_MARKDOWN_LIMIT])]) + remainder(len(rows))


def bullets(title: str, lines: Sequence[str]) -> list[str]:
    if not lines:
        return []
    return [
        f"### {escaped(title)}",
        "\n".join(f"- {escaped(line)}" for line in lines[:_MARKDOWN_LIMIT]) + remainder(len(lines)),
    ]


def remainder(count: int, shown: int = _MARKDOWN_LIMIT) -> str:
    return f"\n\nAnd {count - shown} more, in the JSON and HTML reports." if count > shown else ""


def published(document: Json) -> Json:
    """Fields that start with _ serve only the views for people."""
    return {name: value for name, value in document.items() if not name.startswith("_")}


def print_json(document: object) -> None:
    print(json.dumps(encode(document), indent=2))


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """One line on a terminal, gone at the end, so that what remains can be pasted into a bug report."""

    def show(step: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\x1b[K{step and step + ' ...'}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        show("")
