"""Builds the parts of the plugin, hands each what it needs, and registers them. No part gets to see this object."""

import functools
import os
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._hooks.also_used import AlsoUsed, accelerators_of
from pytest_hwmatrix._hooks.cases import Cases
from pytest_hwmatrix._hooks.labels import PlainTests
from pytest_hwmatrix._hooks.lifecycle import Lifecycle
from pytest_hwmatrix._hooks.rebuilding import Rebuilding
from pytest_hwmatrix._hooks.selection import Selection
from pytest_hwmatrix._hooks.usage import Usage
from pytest_hwmatrix._model.codec import decode
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._probe.detect import Detected, look_up
from pytest_hwmatrix._process.environment import claim_torchrun
from pytest_hwmatrix._settings import Settings
from pytest_hwmatrix._stash import RANK_JOB, RUNNING
from pytest_hwmatrix._state import Context, case_of

if TYPE_CHECKING:
    from pytest_hwmatrix._hooks.known_failures import KnownFailures
    from pytest_hwmatrix._hooks.reporter import Reporter
    from pytest_hwmatrix._hooks.xdist import Worker


class Assembly:
    """Plugins come in three lists, so that a run pays only for the hooks it needs. A later wrapper is further out."""

    def __init__(self, config: pytest.Config, settings: Settings, usage: Usage, reporter: "Reporter | None") -> None:
        """A rank or an xdist worker has no `reporter`. Raises `InputError`."""
        self._reporter, self._worker, self._terms, simulated = reporter, None, [], None
        if reporter is not None and settings.expect is not None:
            from pytest_hwmatrix._select.contract import parse_contract

            self._terms = parse_contract(settings.expect)  # before the probe, so that a typo is refused at once
        if _compat.worker_input(config) is not None:
            from pytest_hwmatrix._hooks.xdist import Worker

            self._worker = Worker(config)
        if settings.simulate and not config.pluginmanager.has_plugin("dsession"):
            from pytest_hwmatrix._simulate.hooks import SimulatedRun

            simulated = SimulatedRun(config)
        self._children_used = simulated.children.has_used_a_device if simulated else None
        #: No test may run: the contract is broken, or this is a plan.
        self.is_halted = settings.plan is not None or bool(self._worker and self._worker.is_halted)
        self.context = _new_context(config, settings, self._worker)
        self.cases = Cases(self.context, usage)
        self.selection = Selection(self.context, self.cases)
        self._known: KnownFailures | None = None
        self._lifecycle: Lifecycle | None = None
        if reporter is not None:
            reporter.take_inventory(self.context.inventory)
        also_used = AlsoUsed(self.context, self._children_used) if accelerators_of(self.context) else None
        self._register(PlainTests() if settings.report else None, simulated, also_used, self.selection, self)

    def start(self) -> None:
        """What options ask for before any test. Raises `InputError`."""
        if self.context.settings.known is not None:
            from pytest_hwmatrix._hooks.known_failures import KnownFailures

            self._known = KnownFailures(self.context, self.cases)
        if self._reporter is not None:
            self._reporter.begin()
            self.is_halted = not self._reporter.check_promises(self.context, self._terms) or self.is_halted

    def start_lifecycle(self) -> Lifecycle:
        if self._lifecycle is None:
            rebuilding = Rebuilding(self.context)
            self._lifecycle = Lifecycle(self.context, self.cases, rebuilding, self._children_used)
            self._register(rebuilding, self._lifecycle)
        return self._lifecycle

    # A wrapper, to come before xdist sends the ids to its controller.
    @pytest.hookimpl(wrapper=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None]:
        listener = self._worker or self._reporter
        # pytest also calls this after a mistyped -k has ended the collection.
        if listener is None or not self.selection.is_arranged:
            return (yield)
        is_real_run = not session.config.option.collectonly
        has_cases = is_real_run and not self.is_halted and any(map(case_of, session.items))
        if has_cases:
            inventory = self.start_lifecycle().check_cards(session.items)
            self.context = self.context._replace(inventory=inventory, visible_inventory=inventory)
        self.selection.publish(session.items, self._known, listener)
        if is_real_run:
            if self.is_halted:
                session.items.clear()
            # A known crash may just have given a plain test its case.
            rank_pool = self.start_lifecycle().expect(session.items) if any(map(case_of, session.items)) else None
            self._register(rank_pool, self._known)
        return (yield)

    def _register(self, *plugins: object) -> None:
        for plugin in filter(None, plugins):
            self.context.config.pluginmanager.register(plugin, f"hwmatrix-{type(plugin).__name__}")


def find_inventory(config: pytest.Config, settings: Settings, *, refresh: bool = False) -> Detected:
    if RANK_JOB in config.stash:
        return Detected(decode(Inventory, config.stash[RANK_JOB]["inventory"]))
    if settings.plan is not None:
        from pytest_hwmatrix._select.machines import load_machine

        return Detected(load_machine(settings.plan, config.invocation_params.dir))
    return look_up(settings, refresh=refresh or settings.expect is not None, say=functools.partial(_compat.say, config))


def _new_context(config: pytest.Config, settings: Settings, worker: "Worker | None") -> Context:
    detected = worker.inventory(settings) if worker else find_inventory(config, settings)
    inventory = detected.inventory
    if inventory.import_breakers and inventory.evidence == "real":
        # Otherwise one vendor's broken package would fail `import torch` for every backend.
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    in_rank, masked = RANK_JOB in config.stash, config.stash.get(RANK_JOB, {}).get("masked_inventory")
    return Context(
        config,
        settings,
        inventory,
        visible_inventory=decode(Inventory, masked) if masked else inventory,
        cache=detected.cache,
        in_rank=in_rank,
        torchrun=None if worker or in_rank else claim_torchrun(),
        worker=(worker.slot, worker.count) if worker else None,
        has_unlike_workers=bool(worker and worker.has_own_hardware),
        workers_folder=worker.shared_folder if worker else None,
        running_item=lambda: config.stash.get(RUNNING, (None, None))[0],
    )
