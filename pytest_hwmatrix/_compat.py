"""Every call into pytest's private API, and xdist's untyped attributes. Tested on pytest 8.4 and the latest.

Each name is looked up when it is needed, so that a pytest without it loses only the feature that needs it.
"""

import contextlib
import functools
import gc
import importlib
import inspect
import itertools
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import pytest

from pytest_hwmatrix._model.errors import IncompatibleError, private_attribute
from pytest_hwmatrix._model.words import printable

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


def _attribute(owner: object, path: str, package: str = "pytest") -> Any:
    return private_attribute(owner, path, package)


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
    """None unless this is an xdist worker. xdist documents this name."""
    return getattr(config, "workerinput", None)


def worker_count(config: pytest.Config) -> int:
    given = worker_input(config)
    if given is not None and "workercount" not in given:
        raise IncompatibleError("workerinput['workercount']", "pytest-xdist")
    return 1 if given is None else int(given["workercount"])


def worker_output(config: pytest.Config) -> dict[str, Any]:
    return cast(dict[str, Any], _attribute(config, "workeroutput", "pytest-xdist"))


def output_of_node(node: Any) -> dict[str, Any]:
    """A worker that crashed has none."""
    return getattr(node, "workeroutput", {})


def is_local(node: Any) -> bool:
    return bool(_attribute(node, "gateway.spec.popen", "pytest-xdist"))


def base_temp(config: pytest.Config) -> Path | None:
    """None under `-p no:tmpdir`."""
    has_one = config.pluginmanager.has_plugin("tmpdir")
    return cast(Path, _attribute(config, "_tmp_path_factory").getbasetemp()) if has_one else None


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


def xfail_of(item: pytest.Item) -> Any:
    """What pytest has made of the test's xfail marks: None, or its `reason`, `strict` and `raises`."""
    return item.stash.get(_private("_pytest.skipping.xfailed_key"), None)


def expected_failure(item: pytest.Item) -> str | None:
    """The reason of the test's xfail mark, if that excuses any kind of failure."""
    expectation = xfail_of(item)
    return None if expectation is None or expectation.raises or item.config.option.runxfail else expectation.reason


def fixtures_in_use(item: pytest.Item) -> Iterator[pytest.FixtureDef[Any]]:
    """The definitions that the test gets: the closest of each name, and those that it wraps. A parameter has none."""
    if not isinstance(item, pytest.Function) and not hasattr(item, "_fixtureinfo"):
        return
    for name, definitions in _attribute(item, "_fixtureinfo.name2fixturedefs").items():
        for definition in reversed(definitions):
            yield definition
            if name not in definition.argnames:
                break


def pieces_of_id(item: pytest.Item) -> list[str]:
    """One for each time that the test was parametrized."""
    return list(_attribute(item, "callspec._idlist"))


def run_phases(item: pytest.Item, keep: pytest.Item | pytest.Collector | None) -> None:
    """Without logging them. Afterwards, only the fixtures of `keep` and its parents remain."""
    _private("_pytest.runner.runtestprotocol")(item, log=False, nextitem=keep)


@contextlib.contextmanager
def leaving_no_trace(item: pytest.Item) -> Iterator[None]:
    """For phases that are run once in earnest and then replayed on the same item."""
    sections, properties = list(_attribute(item, "_report_sections")), list(item.user_properties)
    # Without this count, pytest-rerunfailures leaves fixtures alone, and acts only on the replay.
    count = vars(item).pop("execution_count", None)
    yield
    item._report_sections[:], item.user_properties[:] = sections, properties
    if count is not None:
        vars(item)["execution_count"] = count


def ignore_skips_of_setup_hooks(config: pytest.Config) -> None:
    """Of those that come before the test's own setup. Skips by marks and by fixtures stay."""
    in_order = reversed(config.hook.pytest_runtest_setup.get_hookimpls())
    for hook in itertools.takewhile(lambda hook: hook.plugin_name != "runner", in_order):
        is_pytests = hook.plugin_name == "skipping"
        if not (is_pytests or hook.wrapper or hook.hookwrapper or getattr(hook.function, "func", None) is _never_skip):
            hook.function = functools.partial(_never_skip, hook.function)  # type: ignore[misc]


def _never_skip(hook: Callable[..., object], *arguments: object) -> None:
    __tracebackhide__ = True
    with contextlib.suppress(pytest.skip.Exception):
        hook(*arguments)


def tear_down_to(session: pytest.Session, keep: pytest.Item | pytest.Collector | None) -> None:
    _attribute(session, "_setupstate.teardown_exact")(keep)


def finish_for_conftests(session: pytest.Session) -> int:
    """Runs the `pytest_sessionfinish` of conftest files alone, and returns the exit status that they leave."""
    plugins = session.config.pluginmanager
    others = [
        hook.plugin
        for hook in plugins.hook.pytest_sessionfinish.get_hookimpls()
        if getattr(hook.function, "__module__", "").rpartition(".")[2] != "conftest"
    ]
    session.exitstatus = pytest.ExitCode.OK
    try:
        plugins.subset_hook_caller("pytest_sessionfinish", others)(session=session, exitstatus=session.exitstatus)
    except pytest.exit.Exception as ending:
        print(ending.msg)
        return int(ending.returncode or 0)
    return int(session.exitstatus)


def raise_end_of_run_errors(config: pytest.Config) -> None:
    """What pytest looks for after its last test: errors in finalisers and in threads."""
    gc.collect()
    for plugin, collect in (
        ("unraisableexception", "collect_unraisable"),
        ("threadexception", "collect_thread_exception"),
    ):
        if config.pluginmanager.has_plugin(plugin):
            _private(f"_pytest.{plugin}.{collect}")(config)


def log_handlers(config: pytest.Config) -> tuple[logging.Handler, logging.Handler] | None:
    """(the one behind a report's sections, that of `log_cli`). None under `-p no:logging`."""
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    return plugin and (_attribute(plugin, "report_handler"), _attribute(plugin, "log_cli_handler"))


@contextlib.contextmanager
def capture_suspended(config: pytest.Config) -> Iterator[None]:
    """Of standard input too."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    if capture is None:
        yield
        return
    _attribute(capture, "suspend_global_capture")(in_=True)
    try:
        yield
    finally:
        _attribute(capture, "resume_global_capture")()


def failure_of(text: str, path: str, line: int, message: str) -> Any:
    """A report's `longrepr` that shows `text`, and gives `message` to the short summary and to JUnit."""
    return _private("_pytest._code.code.ReprExceptionInfo")(
        reprtraceback=_private("_pytest._code.code.ReprTracebackNative")([text + "\n"]),
        reprcrash=_private("_pytest._code.code.ReprFileLocation")(path, line, message),
    )


def say(config: pytest.Config, text: str, *, after_dots: bool = False) -> None:
    """Past the capture, since a wait may end with the job's own timeout."""
    capture, start = config.pluginmanager.get_plugin("capturemanager"), "\n" if after_dots else ""
    with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
        os.write(2, f"{start}hwmatrix: {printable(text)}\n".encode(errors="replace"))
