"""Collection in a rank: only the files of the tests that the owner sends, each once."""

import glob
import os
import unittest
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._model.details import skip_reason
from pytest_hwmatrix._model.words import count_of
from pytest_hwmatrix._ranks.items import names_in_file
from pytest_hwmatrix._ranks.protocol import RunTest


class TestNotFoundError(Exception):
    """A rank's collection lacks the test that it was sent. The text says what to do."""


class Finder:
    """The plugin that finds the owner's test in a rank, and keeps the rank from skipping it a second time."""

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
        """Make `unittest.skip` do nothing on import, since the owner has judged it with all devices in sight.

        That decorator replaces the test, so it can't be undone later.
        """
        original = unittest.skip

        def skip(reason: Any) -> Any:
            if callable(reason):  # a bare `@skip`
                return skip("")(reason)
            return lambda test: original(reason)(test) if self._is_in_test else test

        for module in (unittest, unittest.case):
            vars(module)["skip"] = skip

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
        """Collect nothing at the start."""
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_directory(self, path: Path) -> Generator[None, pytest.Collector | None, pytest.Collector | None]:
        """Keep one node for each folder. Files are collected one by one, and conftest fixtures belong to that node."""
        collector = yield
        return self._folders.setdefault(path, collector)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.setdefault((str(item.path), *names_in_file(item)), item)
        self._own_marks[item] = list(item.own_markers)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self._collection_errors.append(f"a rank skipped the module: {skip_reason(report.longrepr)}")
        elif report.failed:
            self._collection_errors.append(report.longreprtext)

    def find(self, session: pytest.Session, order: RunTest) -> pytest.Item:
        """Return the test that an order names. Raise `TestNotFoundError` if this rank does not have it."""
        if order.path not in self._files:
            self._collect(session, order.path)
        item = self._items.get((order.path, *order.names))
        if item is None:
            raise TestNotFoundError(self._why_missing(order))
        return item

    def _collect(self, session: pytest.Session, path: str) -> None:
        self._files.add(path)
        # The owner has taken it for a test file, perhaps only because it was named, so its asserts are rewritten.
        session.config.addinivalue_line("python_files", glob.escape(os.path.basename(path)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the owner has collected this file, and has dealt with them
            session.perform_collect([path])

    def _why_missing(self, order: RunTest) -> str:
        problem = "\n".join(self._collection_errors) or (
            f"a rank did not find {'::'.join(order.names)} in {order.path}. Each rank collects the file "
            "anew, so parameters that are drawn at random need a fixed seed, or fixed ids."
        )
        if self._masked_to is None:
            return problem
        seen = f"only its test's {count_of(self._masked_to, 'device')}" if self._masked_to else "no GPU"
        return (
            f"{problem}\nA rank sees {seen}. In place of "
            "counting devices on import, use min_gpus(N), or pytest_hwmatrix.detect() for the whole machine."
        )

    def overrule_skips(self, item: pytest.Item) -> None:
        """Drop the skips that hooks add here. The owner's hooks have let this test run, and they know more.

        In a rank they see only one file, and none of the earlier results.
        """
        if self._masked_to is None:
            _drop_skip_marks(item, except_for=self._own_marks[item])
        else:  # behind a mask, a written `skipif` that counts devices would come out otherwise too
            for node in item.listchain():
                _drop_skip_marks(node, except_for=[])
        _compat.ignore_skips_of_setup_hooks(item.config)


def _drop_skip_marks(node: Any, except_for: list[pytest.Mark]) -> None:
    marks = node.own_markers
    marks[:] = [mark for mark in marks if mark.name not in ("skip", "skipif") or mark in except_for]
