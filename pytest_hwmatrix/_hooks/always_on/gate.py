"""The few hooks that are always on. They notice the first use of the plugin, and only then load the rest."""

import functools
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_hwmatrix import _api
from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.always_on import options
from pytest_hwmatrix._hooks.stash import RANK_JOB, RUNNING
from pytest_hwmatrix._hooks.usage import Usage, has_rank_tests
from pytest_hwmatrix._settings import Settings

if TYPE_CHECKING:
    from pytest_hwmatrix._hooks.assembly import Assembly
    from pytest_hwmatrix._model.inventory import Inventory


def announce(config: pytest.Config, session: _api.Session) -> None:
    _api.sessions.append(session)
    config.add_cleanup(lambda: _api.sessions.remove(session))


class EarlySession:
    """Answers conftest files while they load, before pytest has finished reading its options."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def detect(self, refresh: bool) -> "Inventory":
        from pytest_hwmatrix._hooks.assembly import find_inventory

        settings = options.read_settings(self._config, self._config.known_args_namespace)
        return find_inventory(self._config, settings, refresh=refresh).inventory

    def current_device(self) -> None:
        return None


class Gate:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config, self._usage = config, Usage(config, settings)
        in_rank = RANK_JOB in config.stash
        self._is_main = not in_rank and compat.worker_input(config) is None
        # Contracts, reports and selection are the parent's business.
        for_rank = settings._replace(
            expect=None, report=(), smoke=False, plan=None, only=None, known=None, refresh=False
        )
        self._settings = for_rank if in_rank else settings

    @functools.cached_property
    def assembly(self) -> "Assembly":
        from pytest_hwmatrix._hooks.assembly import Assembly

        return Assembly(self._config, self._settings, self._usage, is_main=self._is_main)

    @property
    def _has_context(self) -> bool:
        return "assembly" in vars(self) and self.assembly.has("context")

    def detect(self, refresh: bool) -> "Inventory":
        if not refresh:
            context = self.assembly.context
            return context.visible_inventory if RUNNING in self._config.stash else context.inventory
        from pytest_hwmatrix._probe.detect import detect

        return detect(self._settings, refresh=True)

    def current_device(self) -> str | None:
        __tracebackhide__ = True
        if RUNNING not in self._config.stash:
            return None
        return self.assembly.lifecycle.running_case("current_device()").device

    # First, so that a bad option is refused before xdist starts its workers.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self._is_main:
            options.refuse_lost_ini(self._config)
        if self._settings != Settings():
            with options.usage_errors():
                options.check_names(self._settings, lambda: self.assembly.context.known_backends)
                if self._settings.needs_inventory:
                    self.assembly.start()
        if self._config.pluginmanager.has_plugin("dsession"):
            from pytest_hwmatrix._hooks.xdist import Controller

            assembly = self.assembly if self._has_context else None
            controller = Controller(
                self._config,
                inventory=assembly.context.inventory if assembly else None,
                is_cached=bool(assembly and assembly.context.is_cached),
                halted=bool(assembly and assembly.is_halted),
                listener=lambda: self.assembly.reporter,
            )
            self._config.pluginmanager.register(controller, "hwmatrix-controller")

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """Ranks import torch while this process does. xdist workers wait, since most may never need ranks."""
        is_started = "assembly" in vars(self) and self.assembly.has("launcher")
        if isinstance(collector, pytest.Module) and self._is_main and not is_started and has_rank_tests(collector.path):
            self.assembly.launcher.warm_up()

    # A wrapper, so that the backend comes first in the id.
    @pytest.hookimpl(wrapper=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None]:
        if self._settings.device_param:
            self.assembly.cases.parameters.watch(metafunc)
        if self._usage.has_cases(metafunc.definition):
            self.assembly.cases.parametrize(metafunc)
        return (yield)

    # A wrapper, to see the markers that other plugins add and the tests that they deselect.
    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> Generator[None]:
        collected = list(items)
        yield
        with options.usage_errors():
            if self._has_context or any(map(self._usage.needs_backend, items)):
                self.assembly.selection.arrange(session, collected, items)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        self._config.stash[RUNNING] = (item, nextitem)
        try:
            return (yield)
        finally:
            del self._config.stash[RUNNING]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """How an xdist controller, which collects nothing, learns that the plugin is in use."""
        if self._is_main and hasattr(report, "hwmatrix") and not self.assembly.has("reporter"):
            self.assembly.reporter.pytest_runtest_logreport(report)
