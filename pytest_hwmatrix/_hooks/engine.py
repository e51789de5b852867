"""Loaded on first use: detects the machine, arranges the tests, and brings in the parts that they need."""

import functools
import os
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.cases import CASE, Case, Collector, group_by_device, is_test_case
from pytest_hwmatrix._hooks.gate import RANK_JOB, Gate
from pytest_hwmatrix._hooks.outcomes import Outcomes, apply_marks, refuse
from pytest_hwmatrix._hooks.rebuilding import Rebuilding
from pytest_hwmatrix._model.codec import Json, decode, encode
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._probe.detect import CLEAN_UP_ALLOWANCE, detect
from pytest_hwmatrix._process.torchrun import claim_torchrun
from pytest_hwmatrix._select.matrix import Cell, Matrix
from pytest_hwmatrix._select.verdict import Verdict
from pytest_hwmatrix._settings import Settings

if TYPE_CHECKING:
    from pytest_hwmatrix._hooks.cluster import Cluster
    from pytest_hwmatrix._hooks.devices import Devices
    from pytest_hwmatrix._hooks.workers import Worker
    from pytest_hwmatrix._model.rank import Rank
    from pytest_hwmatrix._select.contract import Term


def find_inventory(config: pytest.Config, settings: Settings) -> Inventory:
    if RANK_JOB in config.stash:
        return decode(Inventory, config.stash[RANK_JOB]["inventory"])
    if settings.plan is not None:
        from pytest_hwmatrix._select.machines import load_machine

        return load_machine(settings.plan, config.invocation_params.dir)
    inventory = detect(settings, refresh=settings.expect is not None)
    if settings.simulate is not None:
        from pytest_hwmatrix._simulate.activate import check_registered

        check_registered(settings.simulate, inventory)
    return inventory


class Engine:
    def __init__(self, gate: Gate) -> None:
        self.gate, self.config, self.settings = gate, gate.config, gate.settings
        self.worker = self._worker()
        self.torchrun = claim_torchrun() if gate.reports_here else None
        self.inventory = self._find_inventory()
        self.known_backends = (*self.inventory.backends, *self.settings.extra_backends)
        self.matrix = Matrix(self.inventory, self.settings.backends, self.settings.each_device)
        slot, slots = (self.worker.slot, self.worker.count) if self.worker else (0, 1)
        self.collector = Collector(gate.usage, self.matrix, self._judge, self.known_backends, slot=slot, slots=slots)
        #: No test may run: the contract is broken, or this is a plan.
        self.halted = self.settings.plan is not None or bool(self.worker and self.worker.briefing.get("halted"))
        #: While a distributed test runs in this process.
        self.rank: Rank | None = None
        self._collected: list[pytest.Item] = []
        self._placed_classes: set[type] = set()
        self._rebuilding = Rebuilding(gate)
        self.config.pluginmanager.register(self._rebuilding, "hwmatrix-rebuilding")
        self.config.pluginmanager.register(Outcomes(gate), "hwmatrix-outcomes")
        if self.inventory.import_breakers and self.inventory.evidence == "real":
            # Otherwise one vendor's broken package would fail `import torch` for every backend.
            os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        if gate.reports_here:
            gate.reporter().inventory = self.inventory

    def _worker(self) -> "Worker | None":
        worker_input = compat.worker_input(self.config)
        if worker_input is None:
            return None
        from pytest_hwmatrix._hooks.workers import Worker

        return Worker(self.config, worker_input)

    def _find_inventory(self) -> Inventory:
        settings = self.settings
        if self.worker is None:
            return find_inventory(self.config, settings)
        # A worker may wait for another run's probe, and then for its own.
        patience = 2 * (settings.probe_timeout + CLEAN_UP_ALLOWANCE)
        return decode(Inventory, self.worker.shared_inventory(lambda: encode(detect(settings)), patience))

    def _judge(self, needs: Needs, cell: Cell | None, slot: int) -> Verdict:
        if self.torchrun is not None:
            return self.matrix.judge_under_torchrun(needs, cell, self.torchrun)
        return self.matrix.judge(needs, cell, slot)

    def briefing(self, *, local: bool) -> Json:
        """For an xdist worker. One on another machine has to detect its own hardware."""
        shared = local or self.settings.plan is not None
        return {"halted": self.halted} | ({"inventory": encode(self.inventory)} if shared else {})

    def enforce(self, terms: "list[Term]") -> None:
        from pytest_hwmatrix._hooks.contract import check_contract

        contract = check_contract(self, terms)
        self.gate.reporter().take_contract(contract)
        self.halted = self.halted or bool(contract.breaches)

    @functools.cached_property
    def devices(self) -> "Devices":
        from pytest_hwmatrix._hooks.devices import Devices

        devices = Devices(self)
        self.config.pluginmanager.register(devices, "hwmatrix-devices")
        return devices

    @functools.cached_property
    def cluster(self) -> "Cluster":
        from pytest_hwmatrix._hooks.cluster import Cluster

        cluster = Cluster(self)
        self.config.pluginmanager.register(cluster, "hwmatrix-cluster")
        return cluster

    def arrange(self, session: pytest.Session, collected: list[pytest.Item], selected: list[pytest.Item]) -> None:
        listed = self.settings.report or self.settings.plan
        self._collected = list(dict.fromkeys([*collected, *selected])) if listed else list(selected)
        for item in self._collected:
            if self.gate.usage.needs_backend(item):
                self.place(item)
        if self.settings.only is not None:
            self._deselect_what_is_cheaper(selected)
        group_by_device(selected, list(self.inventory.backends))
        if self.settings.smoke:
            from pytest_hwmatrix._hooks.smoke_items import smoke_items

            smoke = smoke_items(self, session)
            selected[:0] = smoke
            self._collected[:0] = smoke

    def place(self, item: pytest.Item) -> Case:
        case = item.stash[CASE] = self.collector.case_for(item)
        apply_marks(item, case, self.settings.on_broken)
        return case

    def _deselect_what_is_cheaper(self, items: list[pytest.Item]) -> None:
        def is_wanted(item: pytest.Item) -> bool:
            case = item.stash.get(CASE, None)
            if case is None or case.mistake is not None:
                return case is not None
            return case.backend != "cpu" and (self.settings.only == "accelerator" or case.needs.multi_device)

        if dropped := [item for item in items if not is_wanted(item)]:
            items[:] = filter(is_wanted, items)
            self.config.hook.pytest_deselected(items=dropped)

    # A wrapper, to come before xdist sends the ids to its controller.
    @pytest.hookimpl(wrapper=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None]:
        if self.gate.rank_job is not None:
            return (yield)
        if self.settings.report or self.settings.plan:
            from pytest_hwmatrix._hooks.manifest import build_manifest

            manifest = functools.partial(build_manifest, self.config, self._collected, session.items, self.settings)
            if self.worker is not None:
                self.worker.publish_manifest(manifest)
            else:
                self.gate.reporter().take_manifest(manifest())
        if not self.config.option.collectonly:
            if self.halted:
                session.items.clear()
            self._prepare_to_run(session.items)
        return (yield)

    def _prepare_to_run(self, items: list[pytest.Item]) -> None:
        cases = {id(case): case for item in items if (case := item.stash.get(CASE, None))}.values()
        if self.torchrun is not None and (self.settings.smoke or any(case.is_distributed for case in cases)):
            self.cluster.agree_on_order(items)
        runnable = [case for case in cases if case.devices]
        if any(c.backend != "cpu" or c.is_distributed or c.marked.isolated or c.marked.exclusive for c in runnable):
            self.devices.expect(runnable)

    def running_case(self, asker: str, reads: str = "device") -> Case:
        """The running test's case, of which the asker `reads` one attribute. A `TestCase` without one gets it now."""
        __tracebackhide__ = True
        item = self.gate.item
        case = item.stash.get(CASE, None) if item else None
        if item is not None and case is None and is_test_case(item):
            self._placed_classes.add(getattr(item, "cls", object))
            case = self._place_late(item)
        self._rebuilding.note(reads)
        if case is None or not case.devices:
            pytest.fail(
                f"{asker} needs a test that has a backend, and {item.nodeid if item else 'this'} has none. "
                "Name hw_device among the arguments of the test or of one of its fixtures, or mark it with "
                "@pytest.mark.usefixtures('hw_device'), so that its cases can be made at collection.",
                pytrace=False,
            )
        return case

    def _place_late(self, item: pytest.Item) -> Case:
        case = self.place(item)
        if case.verdict.reason is not None and not case.verdict.is_error(self.settings.on_broken):
            pytest.skip(case.verdict.reason)
        if case.verdict.reason is not None:
            refuse(item, case.verdict.reason)
        self.devices.enter_late(item, case)
        return case

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """`setUpClass` may have stored the device for all the methods of its class."""
        if self._placed_classes and CASE not in item.stash and getattr(item, "cls", None) in self._placed_classes:
            self._place_late(item)
