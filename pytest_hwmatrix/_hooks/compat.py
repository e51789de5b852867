"""Every call into pytest's private API, and xdist's untyped attributes. Tested on pytest 8.4 and the latest."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import pytest
from _pytest._code.code import ReprExceptionInfo, ReprFileLocation, ReprTracebackNative
from _pytest.config.findpaths import determine_setup
from _pytest.junitxml import xml_key
from _pytest.runner import runtestprotocol
from _pytest.skipping import xfailed_key


def exempt_from_assert_rewriting(package: str) -> None:
    """pytest recompiles a plugin's modules, on every run where it can't write its own bytecode. Ours gain nothing."""
    for finder in sys.meta_path:
        getattr(finder, "_must_rewrite", set()).discard(package)


def ini_of_any_type(config: pytest.Config, name: str) -> Any:
    """Typed TOML may hold a list, a number or a boolean where an ini file holds text."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that such values will be refused, which is handled below
            return config.getini(name)
    except (TypeError, pytest.UsageError):
        entry = (getattr(config, "_inicfg", None) or config.inicfg)[name]
        return getattr(entry, "value", entry)


def ini_file_for(config: pytest.Config, paths: list[str]) -> Path | None:
    arguments: dict[str, Any] = {
        "inifile": config.option.inifilename,
        "override_ini": None,
        "args": paths,
        "rootdir_cmd_arg": config.option.rootdir,
        "invocation_dir": config.invocation_params.dir,
    }
    accepted = inspect.signature(determine_setup).parameters
    return determine_setup(**{name: value for name, value in arguments.items() if name in accepted})[1]


def stop_writing_junit(config: pytest.Config) -> None:
    if (writer := config.stash.get(xml_key, None)) is not None:
        del config.stash[xml_key]
        config.pluginmanager.unregister(writer)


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
    if fixture.cached_result is not None:
        value, key, error = fixture.cached_result
        fixture.cached_result = cast(Any, (value, _UntilStale(key, is_stale), error))


class _UntilStale:
    def __init__(self, key: object, is_stale: Callable[[], bool]) -> None:
        self._key, self._is_stale = key, is_stale

    def __eq__(self, other: object) -> bool:
        return not self._is_stale() and (other is self._key or bool(other == self._key))


def expected_failure(item: pytest.Item) -> str | None:
    """The reason of the test's xfail mark, if that excuses any kind of failure."""
    expectation = item.stash.get(xfailed_key, None)
    return None if expectation is None or expectation.raises or item.config.option.runxfail else expectation.reason


def wider_fixtures(item: pytest.Item) -> Iterator[pytest.FixtureDef[Any]]:
    """The fixtures of the test that outlive it."""
    info = getattr(item, "_fixtureinfo", None)
    for definitions in info.name2fixturedefs.values() if info else ():
        yield from (definition for definition in definitions if definition.scope != "function")


def run_phases(item: pytest.Item, keep: pytest.Item | pytest.Collector | None) -> list[pytest.TestReport]:
    """Without logging them. Afterwards, only the fixtures of `keep` and its parents remain."""
    return runtestprotocol(item, log=False, nextitem=cast(pytest.Item, keep))


def tear_down_to(session: pytest.Session, keep: pytest.Item | pytest.Collector | None) -> None:
    session._setupstate.teardown_exact(cast(pytest.Item, keep))


def failure_of(text: str, path: str, line: int, message: str) -> Any:
    """A report's `longrepr` that shows `text`, and gives `message` to the short summary and to JUnit."""
    return ReprExceptionInfo(
        reprtraceback=ReprTracebackNative([text + "\n"]), reprcrash=ReprFileLocation(path, line, message)
    )
