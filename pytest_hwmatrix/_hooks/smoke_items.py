"""`--hw-smoke`: the collective smoke test, as one item per backend."""

from pathlib import Path
from typing import Any

import pytest

from pytest_hwmatrix._hooks.engine import Engine
from pytest_hwmatrix._hooks.outcomes import details_of, refuse
from pytest_hwmatrix._model.codec import encode
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._report.recorder import SMOKE_PREFIX
from pytest_hwmatrix._select.matrix import Cell
from pytest_hwmatrix._smoke.local import smoke_test
from pytest_hwmatrix._smoke.results import SmokeRun
from pytest_hwmatrix._smoke.text import describe


class SmokeItem(pytest.Item):
    def __init__(self, *, engine: Engine, backend: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._engine, self.backend = engine, backend
        self.verdict = engine.matrix.judge(Needs(world_size="all"), Cell(backend))

    def setup(self) -> None:
        details = details_of(self)
        details.update(backend=self.backend, category=self.verdict.category)
        self.user_properties.append(("hw_backend", self.backend))
        if self.verdict.is_error(self._engine.settings.on_broken):
            refuse(self, str(self.verdict.reason))
        if self.verdict.reason is not None:
            self.user_properties.append(("hw_skip_category", self.verdict.category))
            raise pytest.skip.Exception(self.verdict.reason)
        if self.backend != "cpu" and self._engine.torchrun is None:
            devices = self._engine.inventory.backend(self.backend).devices
            self._engine.devices.leases.claim(self, self.backend, devices, exclusive=True)

    def runtest(self) -> None:
        run = run_smoke_test(self._engine, self.backend)
        details_of(self)["smoke"] = encode(run)
        if run.status != "passed":
            pytest.fail(describe(run), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath, 0, self.nodeid


def smoke_items(engine: Engine, session: pytest.Session) -> list[pytest.Item]:
    return [
        SmokeItem.from_parent(
            session, name=f"smoke[{name}]", nodeid=f"{SMOKE_PREFIX}{name}]", engine=engine, backend=name
        )
        for name in engine.settings.backends or engine.inventory.present()
    ]


def run_smoke_test(engine: Engine, backend: str) -> SmokeRun:
    timeout = engine.settings.probe_timeout
    if engine.torchrun is None:
        return smoke_test(engine.inventory, backend, timeout=timeout)
    from pytest_hwmatrix._smoke.cluster import cluster_smoke_test

    return cluster_smoke_test(engine.cluster.exchange, engine.inventory, backend, timeout)
