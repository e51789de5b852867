"""The few hooks that are always on. They notice the first use of the plugin, and only then load the rest."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

import pytest_hwmatrix
from pytest_hwmatrix._hooks import compat, options
from pytest_hwmatrix._hooks.usage import Usage, has_rank_tests
from pytest_hwmatrix._settings import Settings

if TYPE_CHECKING:
    from pytest_hwmatrix._hooks.engine import Engine
    from pytest_hwmatrix._hooks.launcher import RankLauncher
    from pytest_hwmatrix._hooks.reporting import Reporter
    from pytest_hwmatrix._model.inventory import Inventory

#: In a rank, what the parent has sent: the inventory, and the rank's place.
RANK_JOB = pytest.StashKey[dict[str, Any]]()


class EarlySession:
    """What `detect()` goes by while conftest files load, before pytest has finished reading its options."""

    item = None

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        pytest_hwmatrix._sessions.append(self)
        config.add_cleanup(lambda: pytest_hwmatrix._sessions.remove(self))

    def detect(self, refresh: bool) -> "Inventory":
        from pytest_hwmatrix._hooks.engine import find_inventory

        settings = options.read_settings(self._config, self._config.known_args_namespace)
        return find_inventory(self._config, settings._replace(refresh=refresh or settings.refresh))


class Gate:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self.config = config
        self.rank_job = config.stash.get(RANK_JOB, None)
        # Contracts, reports and selection are the parent's business.
        in_rank = settings._replace(expect=None, report=(), smoke=False, plan=None, only=None, refresh=False)
        self.settings = in_rank if self.rank_job else settings
        #: The test that is running, and the one after it.
        self.item: pytest.Item | None = None
        self.nextitem: pytest.Item | None = None
        self._engine: Engine | None = None
        self._reporter: Reporter | None = None
        self._launcher: RankLauncher | None = None
        self.usage = Usage(config, settings)
        pytest_hwmatrix._sessions.append(self)
        config.add_cleanup(lambda: pytest_hwmatrix._sessions.remove(self))

    def engine(self) -> "Engine":
        if self._engine is None:
            from pytest_hwmatrix._hooks.engine import Engine

            self._engine = Engine(self)
            self.config.pluginmanager.register(self._engine, "hwmatrix-engine")
        return self._engine

    def reporter(self) -> "Reporter":
        if self._reporter is None:
            from pytest_hwmatrix._hooks.reporting import Reporter

            self._reporter = Reporter(self.config, self.settings)
            self.config.pluginmanager.register(self._reporter, "hwmatrix-reporter")
        return self._reporter

    def launcher(self) -> "RankLauncher":
        if self._launcher is None:
            from pytest_hwmatrix._hooks.launcher import RankLauncher

            self._launcher = RankLauncher(self.config, self.settings)
            self.config.add_cleanup(self._launcher.stop)
        return self._launcher

    @property
    def reports_here(self) -> bool:
        return self.rank_job is None and compat.worker_input(self.config) is None

    def detect(self, refresh: bool) -> "Inventory":
        if not refresh:
            return self.engine().inventory
        from pytest_hwmatrix._probe.detect import detect

        return detect(self.settings, refresh=True)

    # First, so that a bad option is refused before xdist starts its workers.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self.reports_here:
            options.warn_of_lost_ini(self.config)
        if self.config.pluginmanager.has_plugin("dsession"):
            from pytest_hwmatrix._hooks.workers import Controller

            self.config.pluginmanager.register(Controller(self), "hwmatrix-controller")
        if self.settings != Settings():
            from pytest_hwmatrix._hooks.startup import start

            with options.usage_errors():
                start(self)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """Ranks import torch while this process does. xdist workers wait, since most may never need ranks."""
        is_file = isinstance(collector, pytest.Module)
        if is_file and self._launcher is None and self.reports_here and has_rank_tests(collector.path):
            self.launcher().warm_up()

    # A wrapper, so that the backend comes first in the id.
    @pytest.hookimpl(wrapper=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None]:
        if self.usage.has_cases(metafunc.definition):
            self.engine().collector.parametrize(metafunc)
        return (yield)

    # A wrapper, to see the markers that other plugins add and the tests that they deselect.
    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> Generator[None]:
        collected = list(items)
        yield
        if self._engine is not None or any(map(self.usage.needs_backend, items)):
            self.engine().arrange(session, collected, items)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        self.item, self.nextitem = item, nextitem
        try:
            return (yield)
        finally:
            self.item = self.nextitem = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """How an xdist controller, which collects nothing, learns that the plugin is in use."""
        if self._reporter is None and hasattr(report, "hwmatrix") and self.reports_here:
            self.reporter().pytest_runtest_logreport(report)
