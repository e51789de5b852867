"""Collection in a rank: only the files of the tests that the parent sends, each once."""

import glob
import os
import unittest
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.details import skip_reason
from pytest_hwmatrix._model.words import count_of
from pytest_hwmatrix._ranks.replay import names_in_file


class TestNotFoundError(Exception):
    pass


class Finder:
    def __init__(self, masked_to: int | None) -> None:
        """`masked_to` is the number of devices that this rank sees, if it sees only its test's."""
        self._masked_to = masked_to
        self._folders: dict[Path, pytest.Collector | None] = {}
        self._files: set[str] = set()
        self._items: dict[tuple[str, ...], pytest.Item] = {}
        self._collection_errors: list[str] = []
        self._own_marks: dict[pytest.Item, list[pytest.Mark]] = {}
        self._is_in_test = False
        if masked_to is not None:
            self._ignore_unittest_skips()

    def _ignore_unittest_skips(self) -> None:
        """The parent has judged them with all devices in sight. They replace the test, so later is too late."""
        stock = unittest.skip

        def skip(reason: Any) -> Any:
            if callable(reason):  # a bare `@skip`
                return skip("")(reason)
            return lambda test: stock(reason)(test) if self._is_in_test else test

        vars(unittest)["skip"] = vars(unittest.case)["skip"] = skip

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self._is_in_test = True
        try:
            return (yield)
        finally:
            self._is_in_test = False

    @property
    def has_collected(self) -> bool:
        return bool(self._files)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_directory(self, path: Path) -> Generator[None, pytest.Collector | None, pytest.Collector | None]:
        """Each file is collected on its own. They must share their folders, to which conftest fixtures belong."""
        return self._folders.setdefault(path, (yield))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.setdefault((str(item.path), *names_in_file(item)), item)
        self._own_marks[item] = list(item.own_markers)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collection_errors.append(
                f"a rank skipped the module: {skip_reason(report.longrepr)}" if report.skipped else report.longreprtext
            )

    def find(self, session: pytest.Session, order: Json) -> pytest.Item:
        if order["path"] not in self._files:
            self._files.add(order["path"])
            # The parent has taken it for a test file, perhaps only because it was named, so its asserts are rewritten.
            session.config.addinivalue_line("python_files", glob.escape(os.path.basename(order["path"])))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the parent has collected this file, and has dealt with them
                session.perform_collect([order["path"]])
        item = self._items.get((order["path"], *order["names"]))
        if item is None:
            problem = "\n".join(self._collection_errors) or (
                f"a rank did not find {'::'.join(order['names'])} in {order['path']}. Each rank collects the file "
                "anew, so parameters that are drawn at random need a fixed seed, or fixed ids."
            )
            if self._masked_to is not None:
                seen = f"only its test's {count_of(self._masked_to, 'device')}" if self._masked_to else "no GPU"
                problem += (
                    f"\nA rank sees {seen}. In place of "
                    "counting devices on import, use min_gpus(N), or pytest_hwmatrix.detect() for the whole machine."
                )
            raise TestNotFoundError(problem)
        return item

    def overrule_skips(self, item: pytest.Item) -> None:
        """The parent's hooks have let this test run. Here they see only one file, and none of the earlier results."""
        # Behind a mask, a written `skipif` that counts devices would come out otherwise too.
        nodes, kept = ([item], self._own_marks[item]) if self._masked_to is None else (item.listchain(), [])
        for node in nodes:
            marks = node.own_markers
            marks[:] = [mark for mark in marks if mark.name not in ("skip", "skipif") or mark in kept]
        _compat.ignore_skips_of_setup_hooks(item.config)
