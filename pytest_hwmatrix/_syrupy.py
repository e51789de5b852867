"""Keeps syrupy from deleting the snapshots of other backends, and of tests that ran in another process.

syrupy takes a snapshot for unused if this process has not compared it, and `--snapshot-update` then deletes it.
All calls into syrupy are here.
"""

import importlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pytest

from pytest_hwmatrix._model.backends import BACKENDS, NO_BACKEND
from pytest_hwmatrix._model.details import Details
from pytest_hwmatrix._model.errors import private_attribute
from pytest_hwmatrix._model.files import locked

_LOCK_TIMEOUT = 60.0


def has_syrupy(config: pytest.Config) -> bool:
    return config.getoption("update_snapshots", None) is not None


def write_from_rank(config: pytest.Config, folder: Path) -> None:
    """Write a rank's new snapshots, and keep the others. syrupy waits for the session's end, which a rank never has."""
    if config.getoption("update_snapshots", False):
        with locked(folder / "snapshots.lock", _LOCK_TIMEOUT):
            private_attribute(config, "_syrupy.flush_snapshot_write_queue", "syrupy")()


class SnapshotKeeper:
    """Tells syrupy that a snapshot is in use if its case did not run and pass in this process."""

    def __init__(self, config: pytest.Config, extra_backends: Collection[str]) -> None:
        self._backends = {*BACKENDS, *extra_backends, "sim", NO_BACKEND}
        #: By function, as syrupy names it, and then by parameters: whether that case passed under syrupy's eyes.
        self._cases: dict[str, dict[str, bool]] = {}
        session = importlib.import_module("syrupy.session")
        keeps = self.keeps

        class Report(private_attribute(session, "SnapshotReport", "syrupy")):  # type: ignore[misc]
            """syrupy's report, which counts the snapshots that we keep as used."""

            @property
            def unused(self) -> Any:
                for collection in self.discovered:
                    kept = type(collection)(location=collection.location)
                    for snapshot in collection:
                        if keeps(snapshot.name):
                            kept.add(snapshot)
                    if len(kept):
                        self.used.update(kept)
                return super().unused

        patch = pytest.MonkeyPatch()
        patch.setattr(session, "SnapshotReport", Report)
        config.add_cleanup(patch.undo)

    def take(self, report: pytest.TestReport) -> None:
        """Note whether syrupy has seen this report's case pass."""
        details = Details(getattr(report, "hwmatrix", None))
        if report.when != "teardown" and (details.has_case or details.elsewhere):
            function, parameters = _split(report.nodeid.partition("::")[2])
            is_seen = report.when == "call" and report.passed and not details.elsewhere
            self._cases.setdefault(function.replace("::", "."), {})[parameters] = is_seen

    def keeps(self, snapshot: str) -> bool:
        """Tell whether the snapshot of that name must stay, although this process may not have compared it."""
        numbered_function, parameters = _split(snapshot)
        function = re.sub(r"\.\d+$", "", numbered_function)
        cases = self._cases.get(function)
        if not cases:
            return False
        if parameters in cases:
            return not cases[parameters]
        if "" in cases:  # a test without parameters may name its snapshots
            return not cases[""]
        # No case of this run has those parameters. The snapshot is outdated only if its backend has run here.
        seen_cases = [case for case, is_seen in cases.items() if is_seen]
        seen_places = {place for case in seen_cases for place in self._places_in(case)}
        return not self._places_in(parameters) <= seen_places

    def _places_in(self, parameters: str) -> set[str]:
        """Return the backends and devices among the parameters, such as `npu`, or `cuda1` for `cuda:1`."""
        return {word for word in parameters.split("-") if word.rstrip("0123456789") in self._backends}


def _split(name: str) -> tuple[str, str]:
    """Split a name into its function and its parameters. These lose what syrupy would drop from a file's name."""
    function, _, rest = name.partition("[")
    return function, re.sub(r"[^A-Za-z0-9-]", "", rest.partition("]")[0])
