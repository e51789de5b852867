"""pytest's items, reports and exceptions as plain data between a rank and its owner, and their replay there."""

import builtins
import dataclasses
import functools
import json
import sys
import traceback
import warnings
from collections.abc import Iterable, Sequence
from time import time  # bound now, since the test's mocks are in force while it is reported
from typing import Any

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.details import FROM_RANKS, Details, crash_message, details_of, only_skips, skip_reason
from pytest_hwmatrix._model.errors import last_own_place, message_of
from pytest_hwmatrix._model.secret_watch import for_the_report
from pytest_hwmatrix._ranks.combine import combine
from pytest_hwmatrix._ranks.results import Phase, RankResult, TeamResult, When, label_of

_OWN_GROUP = "The ranks have a group already. For code that makes its own, pass init_group=False to hw_distributed."
#: pytest has acted on these by the time a test is sent.
_SETTLED = ("skip", "skipif", "xfail", "parametrize", "usefixtures")
_CHAIN_LIMIT = 10
_TEXT_LIMIT = 10_000
_OUTCOMES: dict[str, Any] = {"failed": pytest.fail, "skipped": pytest.skip, "xfailed": pytest.xfail}


def names_in_file(item: pytest.Item) -> list[str]:
    """How a rank finds the parent's test. Node ids won't do, as they depend on the arguments and on xdist."""
    return [node.name for node in item.listchain() if node.path == item.path and not isinstance(node, pytest.File)]


def phase_of(report: pytest.TestReport, item: pytest.Item, subtests: list[pytest.TestReport]) -> Phase:
    failed_subtests = [subtest for subtest in subtests if subtest.failed]
    details = details_of(report)
    suffix = f" {report.when}"
    phase = Phase(
        when=report.when,
        duration=report.duration,
        at=time(),
        # A report repeats the sections of the earlier phases.
        sections=[
            (title.removeprefix("Captured ").removesuffix(suffix), text)
            for title, text in report.sections
            if text and (title.endswith(suffix) or not title.startswith("Captured "))
        ],
        properties=[_plain(pair) for pair in report.user_properties] if report.when == "teardown" else [],
        details=details.only(FROM_RANKS),
    )
    phase.where = details.where
    if reason := only_skips(subtests):
        Details(phase.details).only_skips = reason
    if failed_subtests and not report.failed:
        _describe_failure(phase, failed_subtests[0], item)
        phase.text = "\n\n".join(f"{subtest.head_line}\n{subtest.longreprtext}" for subtest in failed_subtests)
    elif hasattr(report, "wasxfail"):
        has_failed = report.skipped or any(each.skipped and hasattr(each, "wasxfail") for each in subtests)
        _describe_failure(phase, report, item)
        phase.outcome, phase.message = "xfailed" if has_failed else "xpassed", report.wasxfail
    elif report.skipped:
        phase.outcome, phase.message = "skipped", skip_reason(report.longrepr)
        phase.path, phase.line = report.longrepr[:2] if isinstance(report.longrepr, tuple) else ("", 0)
    elif report.failed and report.when == "call" and details.unexpected_pass:
        phase.outcome, phase.message = "strict-xpassed", report.longreprtext
    elif report.failed:
        _describe_failure(phase, report, item)
    phase.message = for_the_report(str(phase.message or ""))  # an xfail's reason may be anything
    return phase


def _plain(pair: tuple[str, object]) -> tuple[str, object]:
    name, value = pair
    return str(name), value if isinstance(value, str | int | float | None) else str(value)


def _describe_failure(phase: Phase, report: pytest.TestReport, item: pytest.Item) -> None:
    phase.outcome, phase.text = "failed", report.longreprtext
    phase.message = getattr(report, "hwmatrix_reason", None) or crash_message(report.longrepr)
    if "initialize the default process group twice" in phase.message:
        phase.message, phase.text = f"{phase.message} {_OWN_GROUP}", f"{phase.text}\n\n{_OWN_GROUP}"
    # The test's own line says more than a line inside the library that raised.
    entries = getattr(getattr(report.longrepr, "reprtraceback", None), "reprentries", ())
    places = [place for entry in entries if (place := getattr(entry, "reprfileloc", None))]
    own = [place for place in places if place.path.endswith(item.path.name)]
    if place := own[-1] if own else getattr(report.longrepr, "reprcrash", None):
        phase.path, phase.line = str(item.path) if own else place.path, place.lineno


def describe_marks(item: pytest.Item) -> Json:
    xfail = _compat.xfail_of(item)
    if xfail is not None:
        raises = xfail.raises if isinstance(xfail.raises, tuple) else filter(None, [xfail.raises])
        names = [(getattr(each, "__module__", ""), getattr(each, "__qualname__", "")) for each in raises]
        xfail = {"reason": str(xfail.reason), "strict": bool(xfail.strict), "raises": names}
    others = [(mark.name, mark.args, dict(mark.kwargs)) for mark in item.own_markers if mark.name not in _SETTLED]
    return {"xfail": xfail, "others": list(filter(_is_plain_data, others))}


def apply_marks(item: pytest.Item, marks: Json) -> None:
    present = {mark.name for mark in item.own_markers}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the parent has warned of unknown marks
        for name, args, kwargs in marks["others"]:
            if name not in present:
                item.add_marker(getattr(pytest.mark, name).with_args(*args, **kwargs))
    xfail = marks["xfail"]
    raises = tuple(loaded_class(*name) for name in (xfail["raises"] if xfail else ()))
    if None in raises:  # such as a `RaisesGroup`, which only the rank's own copy of the mark can supply
        return
    for node in item.listchain():
        node.own_markers[:] = [mark for mark in node.own_markers if mark.name != "xfail"]
    if xfail is not None:
        item.add_marker(pytest.mark.xfail(**xfail | {"raises": raises or None}))


def _is_plain_data(mark: object) -> bool:
    try:
        json.dumps(mark)
    except (TypeError, ValueError):
        return False
    return True


def describe_exception(error: BaseException | None) -> list[Json]:
    """The exception, and then those that led to it."""
    chain: list[Json] = []
    while error is not None and len(chain) < _CHAIN_LIMIT:
        chain.append(
            {
                "classes": [[kind.__module__, kind.__qualname__] for kind in type(error).__mro__[:-1]],
                "text": message_of(error)[:_TEXT_LIMIT],
                "has_cause": error.__cause__ is not None,
            }
        )
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return chain


def rebuild_exception(chain: list[Json]) -> BaseException:
    first, *earlier = chain
    error = _likeness(first["classes"], first["text"])
    if earlier:
        setattr(error, "__cause__" if first["has_cause"] else "__context__", rebuild_exception(earlier))
    return error


def _likeness(classes: list[list[str]], text: str) -> BaseException:
    """An instance of the nearest class that this process has loaded. No constructor runs, and nothing is imported."""
    module, name = classes[0]
    members: dict[str, object] = {
        "__module__": module,
        "__str__": lambda _: text,
        "__repr__": lambda _: f"{name}({text!r})",
    }
    members["__getattr__"] = object.__getattribute__  # its own may delegate to something that the constructor sets
    # pytest's own outcomes expect attributes that only their constructors set.
    for kind in filter(None, (loaded_class(*each) for each in classes if not each[0].startswith("_pytest."))):
        try:
            is_exact = module == "builtins" and kind.__name__ == name and kind.__str__ is BaseException.__str__
            made: type[BaseException] = kind if is_exact else type(name.rpartition(".")[2], (kind,), members)
            error = made.__new__(made, text)
            traceback.format_exception_only(error)
            return error
        except Exception:  # it can't be subclassed, or can't be shown without its constructor; a base class may do
            continue
    return Exception(text)


def loaded_class(module: str, name: str) -> type[BaseException] | None:
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    return found if isinstance(found, type) and issubclass(found, BaseException) else None


class Replay:
    def __init__(self, item: pytest.Item, team: TeamResult, notices: Iterable[str | None] = ()) -> None:
        """`notices` are for the run's summary."""
        self._item = item
        self._unshown = team.ranks
        self._notices = [notice for notice in notices if notice]
        self._result = combine(team.ranks, str(item.path), team.timeout, team.disagreement)
        self._raised: BaseException | None = None

    def perform(self, when: When, details: Details) -> None:
        """Stands in for one of the item's own methods."""
        __tracebackhide__ = True
        phase = self._result.phases[when]
        if when != "setup" or phase.outcome != "passed":
            ranks, self._unshown = self._unshown, ()
            for rank in ranks:
                show_output(label_of(rank.rank, len(ranks)), rank.stdout, rank.stderr)
            _warn_again(self._item, ranks)
        for title, text in phase.sections:
            self._item.add_report_section(when, title, text)
        self._item.user_properties.extend((name, value) for name, value in phase.properties)
        details.add(Details(phase.details))
        for notice in self._notices:
            details.add_notice(notice)
        if phase.crashed:
            details.crashed = True
        elif phase.outcome == "strict-xpassed":
            details.unexpected_pass = True
        if phase.outcome == "failed" and not details.where:
            details.where = phase.where or last_own_place([(phase.path, phase.line)], self._item.config.rootpath)
        if phase.outcome == "failed" and phase.exception:
            self._raised = rebuild_exception(phase.exception)
            raise self._raised
        if phase.outcome in _OUTCOMES:
            self._raised = _OUTCOMES[phase.outcome].Exception(phase.message, pytrace=False)
            raise self._raised

    def apply_to(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        """Unless something in this process has failed by itself."""
        error = call.excinfo and call.excinfo.value
        if error is not None and error is not self._raised and not isinstance(error, pytest.skip.Exception):
            return
        if self._item.config.getoption("usepdb", False):
            call.excinfo = None  # the ranks have had their prompts, and there is nothing to see here
        phase = self._result.phases[report.when]
        if (
            self._result.crashed
            and (report.when != "teardown" and phase.outcome == "failed")
            and (reason := _compat.expected_failure(self._item)) is not None
        ):
            phase = dataclasses.replace(phase, outcome="xfailed", message=reason)
        vars(report).pop("wasxfail", None)
        if phase.outcome in ("xfailed", "xpassed"):
            report.wasxfail = phase.message
        report.longrepr, report.duration = _longrepr(phase), phase.duration
        if phase.outcome in ("passed", "xpassed"):
            report.outcome = "passed"
        else:
            report.outcome = "skipped" if phase.outcome in ("skipped", "xfailed") else "failed"


def _longrepr(phase: Phase) -> Any:
    if phase.outcome in ("failed", "xfailed"):
        return _compat.failure_of(phase.text or phase.message, phase.path, phase.line, phase.message)
    if phase.outcome == "skipped":
        return phase.path, phase.line, f"Skipped: {phase.message}"
    return phase.message if phase.outcome == "strict-xpassed" else None


def _warn_again(item: pytest.Item, ranks: Sequence[RankResult]) -> None:
    """The ranks have applied the filters, so these go straight to the summary."""
    for text, name, path, line in dict.fromkeys((*each,) for rank in ranks for each in rank.warnings):
        category: Any = getattr(builtins, name, None) or getattr(pytest, name, None)
        warning = category(text) if category else UserWarning(f"{name}: {text}")
        message = warnings.WarningMessage(warning, type(warning), path, line)
        arguments = {"warning_message": message, "nodeid": item.nodeid, "when": "runtest", "location": None}
        item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)


def show_output(label: str, stdout: str, stderr: str) -> None:
    """Through our own streams, so that capture and `-s` treat it like any test's output."""
    for stream, text in ((sys.stdout, stdout), (sys.stderr, stderr)):
        if text:
            encoding = stream.encoding or "utf-8"
            lines = "".join(f"{label}{line}\n" for line in text.splitlines())
            stream.write(lines.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
