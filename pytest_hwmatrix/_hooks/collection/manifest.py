"""The list of all collected tests, with what is known of each before any of them runs."""

import os
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_hwmatrix._hooks.collection.cases import test_id
from pytest_hwmatrix._hooks.reporting.labels import skip_category
from pytest_hwmatrix._hooks.state import Case, Context, case_of
from pytest_hwmatrix._hooks.usage import unittest_skip
from pytest_hwmatrix._model.codec import Json, encode
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._model.scope import Scope
from pytest_hwmatrix._report.recorder import new_result


def build_manifest(context: Context, collected: Sequence[pytest.Item], selected: Sequence[pytest.Item]) -> Json:
    chosen = set(selected)
    requirements: dict[Needs, int] = {}
    results = []
    for item in dict.fromkeys([*selected, *collected]):
        case = case_of(item)
        case = None if case is None or case.origin == "plain" else case
        result = new_result(item.nodeid, test_id(item), case.verdict.backend if case else None)
        if case is not None and case.mistake is None:
            result["requirements"] = requirements.setdefault(case.needs, len(requirements))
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
    if verdict is not None and verdict.is_error(on_broken):
        return {"outcome": "error", "reason": verdict.reason}
    if verdict is not None and verdict.reason is not None:
        return {"outcome": "skipped", "category": verdict.category, "reason": verdict.reason}
    if (reason := _unconditional_skip(item)) is not None:
        return {"outcome": "skipped", "category": skip_category(item, {}), "reason": reason}
    conditional = item.get_closest_marker("skipif") is not None
    return {
        "outcome": "would-run",
        "reason": "unless its skipif holds there, which a plan can't judge" if conditional else None,
    }


def _unconditional_skip(item: pytest.Item) -> str | None:
    if mark := item.get_closest_marker("skip"):
        return str(mark.kwargs.get("reason") or next(iter(mark.args), "unconditional skip"))
    if any(mark.kwargs.get("run") is False and not mark.args for mark in item.iter_markers("xfail")):
        return "xfail(run=False)"
    # unittest's own conditions have been judged on this machine, and can't be told from a plain skip.
    return None if (reason := unittest_skip(item)) is None else f"{reason} (as judged here)"
