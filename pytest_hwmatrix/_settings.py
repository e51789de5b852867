"""Options, resolved once from flag, variable, ini file and default. Shared by the plugin and the command.

Every pytest run in the environment imports this module, so it stays light.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pytest_hwmatrix._model.errors import InputError


class Settings(NamedTuple):
    backends: tuple[str, ...] = ()
    each_device: bool = False
    only: str | None = None
    expect: str | None = None
    smoke: bool = False
    report: tuple[str, ...] = ()
    runner: str | None = None
    plan: str | None = None
    simulate: str | None = None
    on_broken: str = "error"
    refresh: bool = False
    probe_timeout: float = 120.0
    cache_dir: str | None = None
    tests_per_device: int | None = None
    ranks_per_device: int = 1
    lock_dir: str | None = None
    lock_timeout: float = 1800.0
    start_method: str = "auto"
    default_backend: str | None = None
    device_param: tuple[str, ...] = ()
    on_untouched: str = "report"
    known: str | None = None
    tolerances: tuple[str, ...] = ()
    preload: tuple[str, ...] = ()
    extra_backends: tuple[str, ...] = ()

    @property
    def runner_name(self) -> str:
        import socket

        planned = self.plan and os.path.splitext(os.path.basename(self.plan))[0]
        return self.runner or planned or socket.gethostname()

    @property
    def needs_inventory(self) -> bool:
        """Whether or not any test uses the plugin."""
        covers_all_tests = self.report or self.only or self.default_backend or self.device_param or self.known
        return bool(self.expect or self.smoke or self.plan or self.simulate or covers_all_tests)


def _lines(value: Any) -> tuple[str, ...]:
    entries = value if isinstance(value, list) else [value]
    return tuple(line.strip() for entry in entries for line in str(entry).splitlines() if line.strip())


def output_paths(value: Any) -> tuple[str, ...]:
    """A comma after a format's extension ends a path. Any other belongs to it."""
    return _lines([re.sub(r"(?i)(\.json|\.md|\.html) *,", "\\1\n", line) for line in _lines(value)])


def _without_notes(value: Any) -> Any:
    """An ini file keeps a comment that follows a value."""
    return re.sub(r"(?m)(?<=\s)#(?: .*)?$", "", value) if isinstance(value, str) else value


def _text(value: Any) -> str:
    return ",".join(_lines(value))


def _words(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_text(value).replace(",", " ").split()))


def _names(value: Any) -> tuple[str, ...]:
    return _words(_text(value).lower())


def _switch(value: Any) -> bool:
    return _one_of("1", "true", "yes", "on", "0", "false", "no", "off")(value) in ("1", "true", "yes", "on")


def _one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if _text(value).lower() not in choices:
            raise InputError(f"should be one of {', '.join(choices)}")
        return _text(value).lower()

    return parse


def seconds(value: Any) -> float:
    try:
        if 0 < float(value) <= 10**6:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise InputError("should be a number of seconds, above 0 and up to a million")


def positive_count(value: Any) -> int:
    text = _text(value)
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise InputError("should be a whole number, 1 or more")
    return int(text)


class Option(NamedTuple):
    name: str
    parse: Callable[[Any], Any]
    #: None for a switch.
    metavar: str | None
    help: str
    ini_only: bool = False
    #: Given twice, the flag's values add up.
    repeats: bool = False

    @property
    def flag(self) -> str:
        return "--hw-" + self.name.replace("_", "-")

    @property
    def ini(self) -> str:
        return "hw_" + self.name

    @property
    def variable(self) -> str:
        return "HWMATRIX_" + self.name.upper()


def _choice(name: str, choices: str, meaning: str) -> Option:
    return Option(name, _one_of(*choices.split("|")), choices, meaning)


OPTIONS = (
    Option("backends", _names, "LIST", "the project's matrix: only these run; absent ones skip", repeats=True),
    Option("each_device", _switch, None, "give single-device tests a case per device"),
    _choice("only", "accelerator|multi-device", "deselect what a cheaper runner can do"),
    Option("expect", _text, "TERMS", "the runner's contract, such as 'cuda>=2,nvlink,smoke'", repeats=True),
    Option("smoke", _switch, None, "add the collective smoke test"),
    Option("report", output_paths, "PATH", "write a .json, .md or .html report; may be repeated", repeats=True),
    Option("runner", _text, "NAME", "this runner's name in reports (default: the host name)"),
    Option("plan", _text, "MACHINE", "judge every test against a recorded machine, and run none"),
    Option("simulate", _text, "MACHINE", "run on simulated devices, such as cuda:2, npu:2 or h100x8"),
    _choice("on_broken", "error|skip", "what broken hardware gives (default: error)"),
    Option("refresh", _switch, None, "probe the hardware again instead of using the cache"),
    Option("probe_timeout", seconds, "SECONDS", "the probe's deadline (default: 120)"),
    Option("cache_dir", _text, "DIR", "where probe results are kept"),
    Option("tests_per_device", positive_count, "N", "how many tests may share a card (default: no cap)"),
    Option(
        "ranks_per_device", positive_count, "N", "how many ranks may share a card if there are too few (default: 1)"
    ),
    Option("lock_dir", _text, "DIR", "where device leases are kept"),
    Option("lock_timeout", seconds, "SECONDS", "how long a test waits for its devices (default: 1800)"),
    _choice("start_method", "auto|spawn", "spawn starts every rank afresh; auto forks where that is safe"),
    Option("default_backend", lambda value: _text(value).lower(), "B", "run the unmarked tests on B"),
    Option("device_param", _words, "NAME", "a parameter of the suite's own that names a case's device", repeats=True),
    _choice("on_untouched", "report|fail", "what a pass gets that never used its accelerator (default: report)"),
    Option("known", _text, "FILE", "the list of known failures"),
    Option("tolerances", _lines, "LINES", "lines of 'BACKEND DTYPE rtol=R atol=A'", ini_only=True),
    Option("preload", _words, "LIST", "modules that ranks import once", ini_only=True),
    Option("extra_backends", _names, "LIST", "backend names beyond the built-in table", ini_only=True),
)

_PATHS = ("cache_dir", "lock_dir", "known")


def resolve(
    flags: Mapping[str, Any], environment: Mapping[str, str], ini: Mapping[str, Any], ini_folder: str = ""
) -> Settings:
    """`flags` and `ini` are keyed by ini name. Paths are made absolute, as tests may change directory."""
    values = {}
    for option in OPTIONS:
        sources = (
            (option.flag, flags.get(option.ini), ""),
            (option.variable, None if option.ini_only else environment.get(option.variable) or None, ""),
            (option.ini, None if ini.get(option.ini) in ("", []) else _without_notes(ini.get(option.ini)), ini_folder),
        )
        for label, raw, base in sources:
            if raw is None:
                continue
            try:
                value = option.parse(raw)
            except InputError as error:
                raise InputError(f"{label} {error}; got {raw!r}.") from None
            if option.name in _PATHS and value:
                value = os.path.abspath(os.path.join(base, os.path.expanduser(value)))
            if value != "":
                values[option.name] = value
            break
    return Settings(**values)


def report_paths(flags: Mapping[str, Any], environment: Mapping[str, str], ini: Any) -> tuple[str, ...]:
    """The one setting that is wanted even if the others are bad."""
    return output_paths(flags.get("hw_report") or environment.get("HWMATRIX_REPORT") or _without_notes(ini) or [])


def from_environment() -> Settings:
    return resolve({}, os.environ, {})
