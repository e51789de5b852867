"""Which of the collected tests run and in which order, and the list of them all."""

import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._hooks.cases import Cases, test_id
from pytest_hwmatrix._hooks.labels import skip_category
from pytest_hwmatrix._hooks.usage import unittest_skip
from pytest_hwmatrix._model.codec import Json, encode
from pytest_hwmatrix._model.details import Details
from pytest_hwmatrix._model.ids import Scope
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._model.public_ids import public_ids
from pytest_hwmatrix._model.secret_watch import current_watch
from pytest_hwmatrix._model.words import listed
from pytest_hwmatrix._names import MATRIX_FIXTURES
from pytest_hwmatrix._report.recorder import new_result
from pytest_hwmatrix._state import Case, Context, case_of

if TYPE_CHECKING:
    from pytest_hwmatrix._hooks.known_failures import KnownFailures
    from pytest_hwmatrix._hooks.reporter import Reporter
    from pytest_hwmatrix._hooks.xdist import Worker


class Selection:
    def __init__(self, context: Context, cases: Cases) -> None:
        self._context, self._cases = context, cases
        self.is_arranged = False
        #: With the deselected ones, where anything needs those.
        self._listed: list[pytest.Item] = []
        #: The modules that were skipped whole, or failed.
        self._uncollected: list[str] = []
        #: The tests as their modules define them, which is the same however a runner selects or shuffles them.
        self._defined: list[pytest.Item] = []

    # Innermost, so before --lf drops any.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        self._defined += [node for node in report.result if isinstance(node, pytest.Item)]
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._uncollected.append(report.nodeid)

    def arrange(self, session: pytest.Session, collected: list[pytest.Item], selected: list[pytest.Item]) -> None:
        settings = self._context.settings
        lists_all = settings.report or settings.plan or settings.device_param or settings.known
        self._listed = list(dict.fromkeys([*collected, *selected])) if lists_all else list(selected)
        self._cases.assign_where_needed(self._listed)
        if settings.only is not None and (dropped := [item for item in selected if not self._is_wanted(item)]):
            selected[:] = filter(self._is_wanted, selected)
            self._context.config.hook.pytest_deselected(items=dropped)
        _group_by_device(selected, list(self._context.inventory.backends), self._context.has_unlike_workers)
        if settings.smoke:
            from pytest_hwmatrix._smoke.hooks import smoke_items

            smoke = list(smoke_items(self._context, session))
            for item in smoke:
                self._cases.mark(item)
            selected[:0] = self._listed[:0] = smoke
        self.is_arranged = True

    def publish(self, selected: list[pytest.Item], known: "KnownFailures | None", to: "Reporter | Worker") -> None:
        """What collection has found, once the selection is final."""
        settings = self._context.settings
        collected = list(dict.fromkeys([*selected, *self._listed]))
        blanked_ids = self._blanked_ids(collected) if settings.report or settings.known else {}
        if known is not None or settings.device_param:
            scope = scope_of(self._context.config).without(self._uncollected)
            summary = known and known.apply(collected, set(selected), scope, blanked_ids)
            to.take_findings(_concealed({"notices": self._cases.parameters.notices(), "known": summary}))
        if settings.report or settings.plan:
            manifest = _concealed(build_manifest(self._context, collected, selected))
            to.take_manifest(manifest | {"blanked_ids": blanked_ids})

    def _blanked_ids(self, collected: Sequence[pytest.Item]) -> dict[str, str]:
        """Maps the ids that hold a secret to those of the report. What a test sets later changes none."""
        items = dict.fromkeys([*self._defined, *collected])
        ids = [*map(test_id, items), *(item.nodeid for item in items)]
        return public_ids(ids, os.environ)

    def _is_wanted(self, item: pytest.Item) -> bool:
        """By `--hw-only`, which leaves to a cheaper runner what that can do."""
        case = case_of(item)
        if case is None or case.mistake is not None:
            return case is not None
        return case.backend != "cpu" and (self._context.settings.only == "accelerator" or case.needs.multi_device)


def _concealed(findings: Json) -> Json:
    """Blanks them here, since xdist's controller imports no test module, and so lacks the secrets that one sets."""
    watch = current_watch()
    return watch.conceal_in_findings(findings) if watch else findings


def _group_by_device(items: list[pytest.Item], backend_order: Sequence[str], has_unlike_workers: bool) -> None:
    """So that a wider fixture is built once per device. Other tests keep their places in the first group."""
    rank_of = {name: position for position, name in enumerate(backend_order)}
    wider: dict[int, set[str]] = {}

    def group_of(item: pytest.Item) -> tuple[Any, ...] | None:
        case, fixtures = case_of(item), getattr(item, "fixturenames", ())
        if case is None or (MATRIX_FIXTURES.isdisjoint(fixtures) and not case.is_distributed):
            return None
        if has_unlike_workers:  # xdist needs the same order from all of them
            return (rank_of.get(case.backend, len(rank_of)),)
        if not case.devices:
            return None
        if id(fixtures) not in wider:
            outliving = (fixture for fixture in _compat.fixtures_in_use(item) if fixture.scope != "function")
            wider[id(fixtures)] = {name for fixture in outliving for name in fixture.argnames}
        used = wider[id(fixtures)]
        # Ranks on an accelerator are kept only while the very next test can use them.
        team = case.placements if case.is_distributed and case.backend != "cpu" else ()
        several = case.placements if "hw_devices" in used and len(case.devices) > 1 else ()
        first_devices = tuple(devices[0] for devices in case.placements)
        return rank_of[case.backend], team, first_devices, several, case.dtype if "hw_dtype" in used else ""

    groups = {item: group_of(item) for item in items}
    first = min(filter(None, groups.values()), default=())
    items.sort(key=lambda item: groups[item] or first)


def build_manifest(context: Context, collected: Sequence[pytest.Item], selected: Sequence[pytest.Item]) -> Json:
    chosen = set(selected)
    requirements: dict[Needs, int] = {}
    results = []
    for item in collected:
        case = case_of(item)
        case = None if case is None or case.origin == "plain" else case
        result = new_result(item.nodeid, test_id(item), case.verdict.backend if case else None)
        if case is not None and case.mistake is None:
            result["requirements"] = requirements.setdefault(case.needs, len(requirements))
        if case is not None and case.origin == "default":
            result["by_default"] = True
        if case is not None and case.is_smoke:
            result["smoke"] = True
        if item not in chosen:
            result["outcome"] = "deselected"
        elif context.settings.plan is not None:
            result |= _planned(item, case, context.settings.on_broken)
        results.append(result)
    return {
        "results": results,
        "requirements": encode(list(requirements)),
        "scope": encode(scope_of(context.config)),
        "omission": _omission(context.config),
    }


def scope_of(config: pytest.Config) -> Scope:
    if any(config.getoption(name, None) for name in ("ignore_glob", "lf", "pyargs")):
        return Scope()
    root = config.rootpath

    def in_suite(arguments: Sequence[str]) -> list[Path]:
        paths = (Path(os.path.abspath(config.invocation_params.dir / each)) for each in arguments if "::" not in each)
        return [path for path in paths if path.is_relative_to(root)]

    paths, suite = in_suite(config.args), {root / each for each in config.getini("testpaths")}
    is_default = config.args_source is not pytest.Config.ArgsSource.ARGS and config.invocation_params.dir == root
    is_all = is_default or root in paths or (suite and suite <= set(paths))
    starts = [path.relative_to(root).as_posix() + ("/" if path.is_dir() else "::") for path in paths]
    ignored = [path.relative_to(root).as_posix() for path in in_suite(config.getoption("ignore") or ())]
    return Scope(whole=("",) if is_all else tuple(starts), unseen=tuple(ignored))


def _omission(config: pytest.Config) -> str | None:
    """Unlike `-k`, `--lf` leaves tests out without collecting them."""
    if config.getoption("lf", False) and config.cache.get("cache/lastfailed", None):
        return "--lf collected only the tests that failed last time"
    return None


def _planned(item: pytest.Item, case: Case | None, on_broken: str) -> Json:
    verdict = case and case.verdict
    if case is not None and case.mistake is not None:
        return {"outcome": "error", "reason": case.mistake}
    if verdict is not None and verdict.is_error(on_broken) and not item.get_closest_marker("skip"):
        return {"outcome": "error", "reason": verdict.reason}
    if verdict is not None and verdict.reason is not None:
        return {"outcome": "skipped", "category": verdict.category, "reason": verdict.reason}
    if (reason := _unconditional_skip(item)) is not None:
        return {"outcome": "skipped", "category": skip_category(item, Details()), "reason": reason}
    doubts = ["its skipif holds there"] if item.get_closest_marker("skipif") else []
    doubts += [f"{package} is missing there" for package in (case.needs.packages if case else ())]
    return {
        "outcome": "would-run",
        **({"shared_device": True} if verdict is not None and verdict.shares_devices else {}),
        "reason": f"unless {listed(doubts, 'or')}, which a plan can't judge" if doubts else None,
    }


def _unconditional_skip(item: pytest.Item) -> str | None:
    if mark := item.get_closest_marker("skip"):
        return str(mark.kwargs.get("reason") or next(iter(mark.args), "unconditional skip"))
    if any(mark.kwargs.get("run") is False and not mark.args for mark in item.iter_markers("xfail")):
        return "xfail(run=False)"
    # unittest's own conditions have been judged on this machine, and can't be told from a plain skip.
    return None if (reason := unittest_skip(item)) is None else f"{reason} (as judged here)"
