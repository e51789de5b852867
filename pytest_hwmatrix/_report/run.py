"""The report of one run: building it, and reading it back with every field checked."""

import datetime
import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pytest_hwmatrix._model.codec import Json, decode, empty_mapping, encode
from pytest_hwmatrix._model.collective_settings import collective_settings
from pytest_hwmatrix._model.contract import Contract
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.inventory import Evidence, Inventory
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._model.scope import Scope
from pytest_hwmatrix._select.conditions import Situation

SCHEMA = 1
KIND = "a run report from --hw-report=PATH.json"


def build_run(
    *,
    run_id: str,
    runner: str,
    mode: str,
    narrowed: bool,
    scope: Scope,
    why_incomplete: str | None,
    inventory: Inventory,
    results: list[Json],
    requirements: list[Json],
    contract: Contract | None,
    smoke_runs: Sequence[object],
    seconds: float,
    root: Path,
) -> Json:
    return {
        "schema": SCHEMA,
        "evidence": inventory.evidence,
        "run_id": run_id,
        "runner": runner,
        "mode": mode,
        "narrowed": narrowed,
        "scope": encode(scope),
        "complete": why_incomplete is None,
        "incomplete_reason": why_incomplete,
        "commit": _commit(root),
        "created": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "duration": round(seconds, 3),
        "contract": contract and contract.to_json(),
        "collective_settings": collective_settings(os.environ),
        "smoke": encode(smoke_runs),
        "inventory": encode(inventory),
        "requirements": requirements,
        "results": results,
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
