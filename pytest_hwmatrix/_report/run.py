"""The report of one run: building it, and reading that of any release back with every field checked."""

import datetime
import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pytest_hwmatrix._model.codec import Json, decode, empty_mapping, encode
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.ids import Scope
from pytest_hwmatrix._model.inventory import Evidence, Inventory
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._model.secrets import collective_settings
from pytest_hwmatrix._report.recorder import Outcome
from pytest_hwmatrix._select.known_file import Situation

SCHEMA = 1
KIND = "a run report from --hw-report=PATH.json"
_CRASH = re.compile(
    r"pytest was killed or crashed|worker '.*' crashed|"
    r"(the test's process|ranks? \d).* (without a result|timed out after)"
)


def new_report(inventory: Inventory, root: Path, **fields: object) -> Json:
    """`fields` are those that only the run knows."""
    return {
        "schema": SCHEMA,
        "evidence": inventory.evidence,
        "commit": _commit(root),
        "created": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "collective_settings": collective_settings(os.environ),
        "inventory": encode(inventory),
        **fields,
    }


def _commit(root: Path) -> str | None:
    try:
        found = subprocess.run(
            ["git", "rev-parse", "HEAD"], cwd=root, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=10
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return found.stdout.strip() if found.returncode == 0 else None


@dataclass(frozen=True, kw_only=True)
class _RecordedContract:
    terms: str
    breaches: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Heading:
    """All of a report but its results, which are too many to decode into objects."""

    evidence: Evidence
    runner: str
    complete: bool
    mode: Literal["run", "collect-only", "plan"] = "run"
    incomplete_reason: str | None = None
    commit: str | None = None
    created: str | None = None
    scope: Scope = field(default_factory=Scope)
    contract: _RecordedContract | None = None
    collective_settings: Mapping[str, str] = empty_mapping()
    inventory: Inventory | None = None
    requirements: tuple[Needs, ...] = ()


@dataclass(kw_only=True)
class StoredResult:
    test: str
    nodeid: str = ""
    backend: str | None
    outcome: Outcome
    reason: str | None = None
    category: str | None = None
    where: str | None = None
    known: str | None = None
    touched: bool | None = None
    requirements: int | None = None
    collector: bool = False
    smoke: bool = False
    refused: bool = False
    crashed: bool = False
    context_lost: bool = False
    only_teardown: bool = False
    unexpected_pass: bool = False
    xfailed_early: bool = False


def read_heading(document: Json) -> Heading:
    if not isinstance(document.get("results"), list):
        raise InputError("it has no list of results")
    heading = decode(Heading, {**document, "inventory": document.get("inventory") or None})
    if heading.inventory is not None and heading.inventory.evidence != heading.evidence:
        raise InputError(f"it says {heading.evidence} evidence, but its inventory is {heading.inventory.evidence}")
    collectors = [
        str(each.get("test")) for each in document["results"] if isinstance(each, dict) and "collector" in each
    ]
    return replace(heading, scope=heading.scope.without(collectors))


def situation_of(heading: Heading, backend: str | None) -> Situation:
    """A report does not say which of a backend's devices a test had."""
    inventory, name = heading.inventory, backend or "cpu"
    archs = tuple(device.arch for device in inventory.backend(name).devices) if inventory else ()
    return Situation(name, archs, inventory.versions if inventory else {}, heading.runner, heading.evidence != "real")


def upgraded(report: Json) -> Json:
    """Adds the fields to a report that lacks them, in place. Whoever reads it says what else is wrong with it."""
    results = report.get("results")
    if "scope" in report or not isinstance(results, list):
        return report
    files = set()
    for result in results:
        if isinstance(result, dict) and isinstance(test := result.get("test"), str):
            files.add(test.partition("::")[0])
            if test.startswith("hwmatrix::smoke["):
                result["smoke"] = True
            if isinstance(reason := result.get("reason"), str):
                result.update(_fields_in(reason, result.get("outcome")))
    is_whole = report.get("complete") and not report.get("narrowed")
    report["scope"] = {"whole": [f"{file}::" for file in sorted(files)] if is_whole else []}
    return report


def _fields_in(reason: str, outcome: object) -> Json:
    if outcome == "skipped" and reason.startswith("xfailed in "):
        return {"xfailed_early": True}
    if outcome == "skipped" and reason.startswith("listed as skip in "):
        return {"known": "skip", "category": "excluded"}
    if outcome not in ("failed", "error"):
        return {}
    if reason.startswith("[XPASS(strict)]"):
        return {"unexpected_pass": True}
    return {"crashed": True} if _CRASH.match(reason) else {}
