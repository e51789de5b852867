"""Builds each part on first use, and hands it what it needs. No part gets to see this object."""

import functools
import os
from collections.abc import Generator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.collection.cases import Cases
from pytest_hwmatrix._hooks.collection.selection import Selection
from pytest_hwmatrix._hooks.devices.leases import Leases
from pytest_hwmatrix._hooks.devices.placement import Place, Placement
from pytest_hwmatrix._hooks.devices.rebuilding import Rebuilding
from pytest_hwmatrix._hooks.devices.recheck import Recheck
from pytest_hwmatrix._hooks.lifecycle import Lifecycle
from pytest_hwmatrix._hooks.old_reports import keeps_earlier_reports
from pytest_hwmatrix._hooks.progress import say
from pytest_hwmatrix._hooks.reporting.labels import PlainTests
from pytest_hwmatrix._hooks.stash import RANK_JOB
from pytest_hwmatrix._hooks.state import Context, case_of
from pytest_hwmatrix._hooks.usage import Usage
from pytest_hwmatrix._model.codec import decode
from pytest_hwmatrix._model.contract import Contract
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._probe.cache import Detected
from pytest_hwmatrix._probe.detect import look_up
from pytest_hwmatrix._process.torchrun import claim_torchrun
from pytest_hwmatrix._select.matrix import Cell
from pytest_hwmatrix._settings import Settings

if TYPE_CHECKING:
    from pytest_hwmatrix._hooks.collection.known import KnownFailures
    from pytest_hwmatrix._hooks.ranks.launcher import RankLauncher
    from pytest_hwmatrix._hooks.ranks.own import OwnRanks
    from pytest_hwmatrix._hooks.ranks.torchrun import TorchrunRanks
    from pytest_hwmatrix._hooks.reporting.reporter import Reporter
    from pytest_hwmatrix._hooks.smoke import Smoke
    from pytest_hwmatrix._hooks.xdist import Worker
    from pytest_hwmatrix._select.contract import Term
    from pytest_hwmatrix._select.known import KnownFile

_Plugin = TypeVar("_Plugin")


def find_inventory(config: pytest.Config, settings: Settings, *, refresh: bool = False) -> Detected:
    if RANK_JOB in config.stash:
        return Detected(decode(Inventory, config.stash[RANK_JOB]["inventory"]))
    if settings.plan is not None:
        from pytest_hwmatrix._select.machines import load_machine

        return Detected(load_machine(settings.plan, config.invocation_params.dir))
    found = look_up(settings, refresh=refresh or settings.expect is not None, say=functools.partial(say, config))
    if settings.simulate is not None:
        from pytest_hwmatrix._simulate.activate import check_registered

        check_registered(settings.simulate, found.inventory)
    return found


class Assembly:
    def __init__(self, config: pytest.Config, settings: Settings, usage: Usage, *, is_main: bool) -> None:
        """`is_main` is for the process that reports: neither a rank nor an xdist worker."""
        self._config, self._settings, self._usage, self._is_main = config, settings, usage, is_main
        #: No test may run: the contract is broken, or this is a plan.
        self.is_halted = settings.plan is not None or bool(self._worker and self._worker.is_halted)
        self._uncollected: list[str] = []

    def has(self, part: str) -> bool:
        return part in vars(self)

    def start(self) -> None:
        """What options ask for before any test. Raises `InputError`."""
        terms = []
        if self._is_main:
            self.reporter.check_paths()
        if self._is_main and self._settings.expect is not None:
            from pytest_hwmatrix._select.contract import parse_contract

            terms = parse_contract(self._settings.expect)
        context = self.context
        if self._settings.known is not None:
            self._known_file  # noqa: B018 - a bad line is refused before any test is collected
        if self._is_main:
            self.reporter.begin()
        if self._is_main and (name := self._settings.default_backend) is not None:
            self._require(name, context)
        if terms:
            self._enforce(terms, context)

    def _require(self, name: str, context: Context) -> None:
        """Skipping a whole suite for want of its default backend would be green."""
        verdict = context.matrix.judge(Needs(), Cell(name))
        if verdict.reason is not None:
            self.reporter.halt(
                f"--hw-default-backend={name} {verdict.reason}. Run `hwmatrix doctor`, or name another backend."
            )
            self.is_halted = True

    def _enforce(self, terms: "list[Term]", context: Context) -> None:
        from pytest_hwmatrix._select import contract

        contract.check_names(terms, context.known_backends)
        breaches, runs = contract.breaches(terms, context.inventory), []
        if not breaches and any(term.subject == "smoke" for term in terms):
            from pytest_hwmatrix._smoke.text import smoke_breaches

            runs = [self._smoke.run(backend) for backend in contract.backends_meant(terms, context.inventory)]
            breaches = smoke_breaches(runs)
        backends = tuple(contract.expected_backends(terms))
        self.reporter.take_contract(Contract(self._settings.expect or "", backends, tuple(breaches)), runs)
        self.is_halted = self.is_halted or bool(breaches)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._uncollected.append(report.nodeid)

    # A wrapper, to come before xdist sends the ids to its controller.
    @pytest.hookimpl(wrapper=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None]:
        if (self._settings.known or self._settings.device_param) and not self.context.in_rank:
            self._publish_findings(session.items)
        if self._settings.report or self._settings.plan:
            if self._worker is not None:
                self._worker.publish_manifest(lambda: self.selection.manifest(session.items))
            else:
                self.reporter.take_manifest(self.selection.manifest(session.items))
        if not (self._config.option.collectonly or self.context.in_rank):
            if self.is_halted:
                session.items.clear()
            self._prepare_to_run(session.items)
        return (yield)

    def _publish_findings(self, items: list[pytest.Item]) -> None:
        collected = list(dict.fromkeys([*items, *self.selection.listed]))
        findings = {
            "notices": self.cases.parameters.notices(),
            "known": self._known.apply(collected, set(items), self._uncollected) if self._settings.known else None,
        }
        if self._worker is not None:
            self._worker.publish_findings(findings)
        else:
            self.reporter.take_findings(findings)

    def _prepare_to_run(self, items: list[pytest.Item]) -> None:
        cases = list({id(case): case for case in map(case_of, items) if case}.values())
        if cases:
            self.lifecycle.expect(cases)
        if self._settings.known:
            self._plugin(self._known)  # after the lifecycle, whose reports it judges
        if self.context.torchrun is not None and any(case.is_distributed for case in cases):
            self._torchrun_ranks.agree_on_order(items)
        if any(self._placement.of(case) is Place.OWN_RANKS for case in cases):
            self.launcher.remember_environment()

    # The parts

    @cached_property
    def context(self) -> Context:
        worker = self._worker
        found = worker.inventory(self._settings) if worker else find_inventory(self._config, self._settings)
        inventory = found.inventory
        if inventory.import_breakers and inventory.evidence == "real":
            # Otherwise one vendor's broken package would fail `import torch` for every backend.
            os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        if self._is_main:
            self.reporter.take_inventory(inventory)
        if self._settings.report:
            self._plugin(PlainTests())
        if self._settings.simulate:
            from pytest_hwmatrix._hooks.limits import SimulationLimits

            self._plugin(SimulationLimits())
        self._plugin(self)
        masked = self._config.stash.get(RANK_JOB, {}).get("masked_inventory")
        return Context(
            self._config,
            self._settings,
            inventory,
            visible_inventory=decode(Inventory, masked) if masked else inventory,
            is_cached=found.is_cached,
            in_rank=RANK_JOB in self._config.stash,
            torchrun=claim_torchrun() if self._is_main else None,
            worker=(worker.slot, worker.count) if worker else None,
            has_unlike_workers=bool(worker and worker.has_own_hardware),
        )

    @cached_property
    def cases(self) -> Cases:
        return Cases(self.context, self._usage)

    @cached_property
    def selection(self) -> Selection:
        return Selection(self.context, self.cases, self._smoke.items if self._settings.smoke else None)

    @cached_property
    def lifecycle(self) -> Lifecycle:
        return self._plugin(
            Lifecycle(
                self.context,
                assign=self.cases.assign,
                placement=self._placement,
                leases=Leases(self.context),
                recheck=Recheck(self.context),
                rebuilding=self._plugin(Rebuilding(self.context)),
                own_ranks=lambda: self._own_ranks,
                torchrun_ranks=lambda: self._torchrun_ranks,
            )
        )

    @cached_property
    def reporter(self) -> "Reporter":
        from pytest_hwmatrix._hooks.reporting.reporter import Reporter

        return self._plugin(
            Reporter(self._config, self._settings, keeps_earlier_reports=keeps_earlier_reports(self._config))
        )

    @cached_property
    def launcher(self) -> "RankLauncher":
        from pytest_hwmatrix._hooks.ranks.launcher import RankLauncher

        return RankLauncher(self._config, self._settings)

    @cached_property
    def _known_file(self) -> "KnownFile":
        from pytest_hwmatrix._select.known import KnownFile

        return KnownFile.read(Path(self._settings.known or ""), (*self.context.known_backends, "sim"))

    @cached_property
    def _known(self) -> "KnownFailures":
        from pytest_hwmatrix._hooks.collection.known import KnownFailures

        return KnownFailures(self.context, self.cases, self._known_file)

    @cached_property
    def _placement(self) -> Placement:
        return Placement(self.context)

    @cached_property
    def _own_ranks(self) -> "OwnRanks":
        from pytest_hwmatrix._hooks.ranks.own import OwnRanks

        return self._plugin(OwnRanks(self.context, self.launcher))

    @cached_property
    def _torchrun_ranks(self) -> "TorchrunRanks":
        from pytest_hwmatrix._hooks.ranks.torchrun import TorchrunRanks

        return TorchrunRanks(self.context, self.launcher.new_folder)

    @cached_property
    def _smoke(self) -> "Smoke":
        from pytest_hwmatrix._hooks.smoke import Smoke

        return Smoke(self.context, self._torchrun_ranks.exchange if self.context.torchrun else None)

    @cached_property
    def _worker(self) -> "Worker | None":
        if compat.worker_input(self._config) is None:
            return None
        from pytest_hwmatrix._hooks.xdist import Worker

        return Worker(self._config)

    def _plugin(self, plugin: _Plugin) -> _Plugin:
        self._config.pluginmanager.register(plugin, f"hwmatrix-{type(plugin).__name__}")
        return plugin
