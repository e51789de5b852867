"""Every call into pytest's private API, and xdist's untyped attributes. Tested on pytest 8.4 and the latest.

Each name is looked up when it is needed, so that a pytest without it loses only the feature that needs it.
"""

import functools
import gc
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import pytest

from pytest_hwmatrix._model.errors import IncompatibleError

_FOR_RANKS = (
    "_pytest.runner.runtestprotocol",
    "_pytest.skipping.xfailed_key",
    "_pytest._code.code.ReprExceptionInfo",
    "_pytest._code.code.ReprFileLocation",
    "_pytest._code.code.ReprTracebackNative",
    "_pytest.threadexception.collect_thread_exception",
    "_pytest.unraisableexception.collect_unraisable",
)


def _private(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError):
        raise IncompatibleError(name, "pytest") from None


def _attribute(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise IncompatibleError(f"{type(owner).__name__}.{name}", "pytest")
    return getattr(owner, name)


@functools.cache
def check_for_ranks() -> None:
    """So that a test that needs another process is refused before it starts one."""
    for name in _FOR_RANKS:
        _private(name)


def exempt_from_assert_rewriting(package: str) -> None:
    """pytest recompiles a plugin's modules, on every run where it can't write its own bytecode. Ours gain nothing."""
    for finder in sys.meta_path:
        if isinstance(names := getattr(finder, "_must_rewrite", None), set):
            names.discard(package)


def ini_of_any_type(config: pytest.Config, name: str) -> Any:
    """Typed TOML may hold a list, a number or a boolean where an ini file holds text."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that such values will be refused, which is handled below
            return config.getini(name)
    except (TypeError, pytest.UsageError):
        entry = (getattr(config, "_inicfg", None) or _attribute(config, "inicfg"))[name]
        return getattr(entry, "value", entry)


def ini_file_for(config: pytest.Config, paths: list[str]) -> Path | None:
    arguments: dict[str, Any] = {
        "inifile": config.option.inifilename,
        "override_ini": None,
        "args": paths,
        "rootdir_cmd_arg": config.option.rootdir,
        "invocation_dir": config.invocation_params.dir,
    }
    determine_setup = _private("_pytest.config.findpaths.determine_setup")
    accepted = inspect.signature(determine_setup).parameters
    return cast(Path | None, determine_setup(**{name: arguments[name] for name in arguments if name in accepted})[1])


def stop_writing_junit(config: pytest.Config) -> None:
    if config.getoption("xmlpath", None):
        key = _private("_pytest.junitxml.xml_key")
        config.pluginmanager.unregister(config.stash[key])
        del config.stash[key]


def worker_input(config: pytest.Config) -> dict[str, Any] | None:
    """None unless this is an xdist worker."""
    return getattr(config, "workerinput", None)


def worker_output(config_or_node: Any) -> dict[str, Any]:
    """A worker that crashed has none."""
    return getattr(config_or_node, "workeroutput", {})


def base_temp(config: pytest.Config) -> Path | None:
    """None under `-p no:tmpdir`."""
    factory = getattr(config, "_tmp_path_factory", None)
    return None if factory is None else cast(Path, factory.getbasetemp())


def rebuild_when(fixture: pytest.FixtureDef[Any], is_stale: Callable[[], bool]) -> None:
    """Call once a fixture has been set up: pytest then rebuilds it, and what uses it, on a request that finds it stale.

    Parametrizing the fixture would do that too, but pytest would then rebuild by parameter index, reorder
    the tests its own way, and refuse it to `TestCase` methods. Instead this uses that pytest compares a
    later request's parameter with the key under which it cached the value.
    """
    if _attribute(fixture, "cached_result") is not None:
        value, key, *rest = cast(Any, fixture.cached_result)
        fixture.cached_result = cast(Any, (value, _UntilStale(key, is_stale), *rest))


class _UntilStale:
    def __init__(self, key: object, is_stale: Callable[[], bool]) -> None:
        self._key, self._is_stale = key, is_stale

    def __eq__(self, other: object) -> bool:
        return not self._is_stale() and (other is self._key or bool(other == self._key))


def expected_failure(item: pytest.Item) -> str | None:
    """The reason of the test's xfail mark, if that excuses any kind of failure."""
    expectation = item.stash.get(_private("_pytest.skipping.xfailed_key"), None)
    return None if expectation is None or expectation.raises or item.config.option.runxfail else expectation.reason


def fixtures_in_use(item: pytest.Item) -> Iterator[pytest.FixtureDef[Any]]:
    """The definitions that the test gets: the closest of each name, and those that it wraps. A parameter has none."""
    if not isinstance(item, pytest.Function) and not hasattr(item, "_fixtureinfo"):
        return
    for name, definitions in _attribute(_attribute(item, "_fixtureinfo"), "name2fixturedefs").items():
        for definition in reversed(definitions):
            yield definition
            if name not in definition.argnames:
                break


def run_phases(item: pytest.Item, keep: pytest.Item | pytest.Collector | None) -> list[pytest.TestReport]:
    """Without logging them. Afterwards, only the fixtures of `keep` and its parents remain."""
    return list(_private("_pytest.runner.runtestprotocol")(item, log=False, nextitem=keep))


def tear_down_to(session: pytest.Session, keep: pytest.Item | pytest.Collector | None) -> None:
    _attribute(_attribute(session, "_setupstate"), "teardown_exact")(keep)


def raise_end_of_run_errors(config: pytest.Config) -> None:
    """What pytest looks for after its last test: errors in finalisers and in threads."""
    gc.collect()
    for plugin, collect in (
        ("unraisableexception", "collect_unraisable"),
        ("threadexception", "collect_thread_exception"),
    ):
        if config.pluginmanager.has_plugin(plugin):
            _private(f"_pytest.{plugin}.{collect}")(config)


def failure_of(text: str, path: str, line: int, message: str) -> Any:
    """A report's `longrepr` that shows `text`, and gives `message` to the short summary and to JUnit."""
    return _private("_pytest._code.code.ReprExceptionInfo")(
        reprtraceback=_private("_pytest._code.code.ReprTracebackNative")([text + "\n"]),
        reprcrash=_private("_pytest._code.code.ReprFileLocation")(path, line, message),
    )
