"""One self-contained page, rendered from a fleet's JSON. A single run is a fleet of one."""

import base64
import hashlib
import json
from importlib import resources

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.words import printable
from pytest_hwmatrix._report import findings


def fleet_html(fleet: Json) -> str:
    folder = resources.files(__package__) / "page"
    page, style, script = ((folder / name).read_text(encoding="utf-8") for name in ("page.html", "page.css", "page.js"))
    # With no `<` in it, the data can't end its element. The script only ever writes it as text.
    data = json.dumps(_page_data(fleet), separators=(",", ":")).replace("<", "\\u003c")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    for name, value in (("DIGEST", digest), ("STYLE", style), ("SCRIPT", script), ("DATA", data)):
        page = page.replace(f"@{name}@", value, 1)
    return page


def _page_data(fleet: Json) -> Json:
    """Most cells are alike, so each test refers to a table of the distinct ones."""
    cells: dict[tuple[str, ...], int] = {}
    never_ran = {entry["test"]: entry for entry in fleet["never_ran"]}
    gaps: dict[str, list[str]] = {}
    for gap in fleet["gaps"]:
        gaps.setdefault(gap["test"], []).append(gap["backend"])

    def number(cell: Json | None) -> int:
        return (
            -1
            if cell is None
            else cells.setdefault((cell["outcome"], cell["runner"], cell["reason"] or ""), len(cells))
        )

    def remark(test: str) -> str:
        entry = never_ran.get(test)
        nowhere = entry and f"Ran nowhere{' (allowed)' if entry['allowed'] else ''}. Needs {entry['needs']}."
        return " ".join(filter(None, [nowhere, f"Never ran on {', '.join(gaps[test])}." if test in gaps else None]))

    tests = [
        [printable(test), list(map(number, row)), int(test in never_ran), int(test in gaps), remark(test)]
        for test, row in fleet["matrix"].items()
    ]
    return {
        "headline": findings.headline(fleet),
        "warnings": list(findings.warnings(fleet)),
        "advice": findings.advice(fleet),
        "runners": [runner | {"state": findings.runner_state(runner)} for runner in fleet["runners"]],
        "columns": list(map(findings.column_label, fleet["columns"])),
        "cells": list(cells),
        "tests": tests,
    }
