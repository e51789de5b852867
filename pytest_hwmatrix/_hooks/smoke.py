"""The collective smoke test under pytest: for a contract, and with `--hw-smoke` as one item per backend."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_hwmatrix._hooks.state import CASE, SMOKE_RUN, Case, Context
from pytest_hwmatrix._model.codec import encode
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._select.markers import Marked
from pytest_hwmatrix._select.matrix import Cell
from pytest_hwmatrix._smoke.local import smoke_test
from pytest_hwmatrix._smoke.results import SmokeRun
from pytest_hwmatrix._smoke.text import describe

if TYPE_CHECKING:
    from pytest_hwmatrix._torch.exchange import Exchange


class Smoke:
    def __init__(self, context: Context, exchange: "Exchange | None") -> None:
        """`exchange` is given under torchrun."""
        self._context, self._exchange = context, exchange

    def run(self, backend: str) -> SmokeRun:
        inventory, timeout = self._context.inventory, self._context.settings.probe_timeout
        if self._exchange is None:
            return smoke_test(inventory, backend, timeout=timeout)
        from pytest_hwmatrix._smoke.cluster import cluster_smoke_test

        return cluster_smoke_test(self._exchange, inventory, backend, timeout)

    def items(self, session: pytest.Session) -> list[pytest.Item]:
        items: list[pytest.Item] = []
        inventory, needs = self._context.inventory, Needs(world_size="all")
        for name in self._context.settings.backends or inventory.present():
            item = SmokeItem.from_parent(
                session, name=f"smoke[{name}]", nodeid=f"hwmatrix::smoke[{name}]", run=self.run
            )
            verdict = self._context.matrix.judge(needs, Cell(name))
            devices = tuple(inventory.device_string(name, index) for index in verdict.devices)
            item.stash[CASE] = Case(Marked(), needs, verdict, devices=devices, is_smoke=True)
            items.append(item)
        return items


class SmokeItem(pytest.Item):
    def __init__(self, *, run: Callable[[str], SmokeRun], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._run = run

    def runtest(self) -> None:
        run = self._run(self.stash[CASE].backend)
        self.stash[SMOKE_RUN] = encode(run)
        if run.status != "passed":
            pytest.fail(describe(run), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath, 0, self.nodeid
