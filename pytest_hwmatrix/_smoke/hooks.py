"""The collective smoke test under pytest: for a contract, and with `--hw-smoke` as one item per backend."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_hwmatrix._model.codec import encode
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._model.terms import Term, expected_backends
from pytest_hwmatrix._select import contract
from pytest_hwmatrix._select.markers import Marked
from pytest_hwmatrix._select.verdict import Variant
from pytest_hwmatrix._smoke.outcome import SmokeRun, describe, smoke_breaches
from pytest_hwmatrix._smoke.trials import cluster_smoke_test, judge_smoke_test, smoke_test
from pytest_hwmatrix._state import CASE, SMOKE_RUN, Case, Context


def run_smoke_test(context: Context, backend: str) -> SmokeRun:
    """Run the smoke test on ranks of our own, or under torchrun on its ranks."""
    timeout = context.settings.probe_timeout
    if context.torchrun is None:
        ranks = 2 if _shares(context, backend) else None
        return smoke_test(context.inventory, backend, ranks=ranks, timeout=timeout)
    from pytest_hwmatrix._ranks.torchrun import torchrun_ranks  # it imports torch

    return cluster_smoke_test(torchrun_ranks(context).exchange, context.inventory, backend, timeout)


def _shares(context: Context, backend: str) -> bool:
    """Return whether the smoke test puts two ranks on one card. It does if the runner's tests may do so."""
    is_allowed = (context.matrix.ranks_per_device or 1) > 1
    return is_allowed and judge_smoke_test(context.inventory, backend, 2).shares_devices


def check_contract(context: Context, terms: list[Term]) -> tuple[contract.Contract, list[SmokeRun]]:
    """Check a contract, and return it with the smoke tests that it asked for. Raises `InputError`."""
    contract.check_names(terms, context.known_backends)
    breaches = contract.breaches(terms, context.inventory)
    runs = []
    if context.inventory.evidence == "real":
        breaches += contract.package_breaches(terms, context.settings.probe_timeout)
    if not breaches and any(term.subject == "smoke" for term in terms):
        runs = [run_smoke_test(context, backend) for backend in contract.backends_meant(terms, context.inventory)]
        breaches = smoke_breaches(runs)
    backends = tuple(expected_backends(terms))
    return contract.Contract(context.settings.expect or "", backends, tuple(breaches)), runs


def smoke_items(context: Context, session: pytest.Session) -> Iterator[pytest.Item]:
    """Yield a test for each backend, with a case that asks for all of its devices."""
    needs = Needs(world_size="all")
    for name in context.settings.backends or context.inventory.present():
        item = SmokeItem.from_parent(session, name=f"smoke[{name}]", nodeid=f"hwmatrix::smoke[{name}]", context=context)
        verdict = context.matrix.judge(needs, Variant(name))
        if verdict.devices and _shares(context, name):
            verdict = verdict._replace(devices=verdict.devices * 2)
        devices = tuple(context.inventory.device_string(name, index) for index in verdict.devices)
        item.stash[CASE] = Case(Marked(), needs, verdict, devices=devices, is_smoke=True)
        yield item


class SmokeItem(pytest.Item):
    """One backend's smoke test, as a test of pytest's."""

    def __init__(self, *, context: Context, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._context = context

    def runtest(self) -> None:
        run = run_smoke_test(self._context, self.stash[CASE].backend)
        self.stash[SMOKE_RUN] = encode(run)
        if run.status != "passed":
            pytest.fail(describe(run), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath, 0, self.nodeid
