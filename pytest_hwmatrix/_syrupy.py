"""syrupy takes a snapshot for unused if this process has not compared it, and `--snapshot-update` then deletes it.

That would hit those of other backends, and of tests that ran in another process. All calls into syrupy are here.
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
    """syrupy would do it when the session ends, which a rank's never does. A write keeps the other snapshots."""
    if config.getoption("update_snapshots", False):
        with locked(folder / "snapshots.lock", _LOCK_TIMEOUT):
            private_attribute(config, "_syrupy.flush_snapshot_write_queue", "syrupy")()


class SnapshotKeeper:
    def __init__(self, config: pytest.Config, extra_backends: Collection[str]) -> None:
        self._backends = {*BACKENDS, *extra_backends, "sim", NO_BACKEND}
        #: By function, as syrupy names it, and then by parameters: whether that case passed under syrupy's eyes.
        self._cases: dict[str, dict[str, bool]] = {}
        session, keeper = importlib.import_module("syrupy.session"), self

        class Report(private_attribute(session, "SnapshotReport", "syrupy")):  # type: ignore[misc]
            @property
            def unused(self) -> Any:
                for found in self.discovered:
                    kept = type(found)(location=found.location)
                    for snapshot in found:
                        if keeper.keeps(snapshot.name):
                            kept.add(snapshot)
                    if len(kept):
                        self.used.update(kept)
                return super().unused

        patch = pytest.MonkeyPatch()
        patch.setattr(session, "SnapshotReport", Report)
        config.add_cleanup(patch.undo)

    def take(self, report: pytest.TestReport) -> None:
        details = Details(getattr(report, "hwmatrix", None))
        if report.when != "teardown" and (details.has_case or details.elsewhere):
            function, parameters = _split(report.nodeid.partition("::")[2])
            is_seen = report.when == "call" and report.passed and not details.elsewhere
            self._cases.setdefault(function.replace("::", "."), {})[parameters] = is_seen

    def keeps(self, snapshot: str) -> bool:
        function, parameters = _split(snapshot)
        cases = self._cases.get(re.sub(r"\.\d+$", "", function), {})
        if (case := parameters if parameters in cases else "") in cases:  # a test without any may name its snapshots
            return not cases[case]
        seen = {place for each, is_seen in cases.items() if is_seen for place in self._places_in(each)}
        return bool(cases) and not self._places_in(parameters) <= seen

    def _places_in(self, parameters: str) -> set[str]:
        """Such as `npu`, and `cuda1` for `cuda:1`."""
        return {word for word in parameters.split("-") if word.rstrip("0123456789") in self._backends}


def _split(name: str) -> tuple[str, str]:
    """(function, parameters). These lose what syrupy would drop from a file's name."""
    function, _, rest = name.partition("[")
    return function, re.sub(r"[^A-Za-z0-9-]", "", rest.partition("]")[0])
