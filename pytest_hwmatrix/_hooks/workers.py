"""xdist: giving each worker its slot, and sharing one inventory and one list of tests."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.gate import Gate
from pytest_hwmatrix._model.files import write_atomically

_KEY = "hwmatrix"
_INVENTORY, _MANIFEST = "inventory.json", "manifest.json"
Json = dict[str, Any]


class Controller:
    """Always on under xdist, so it writes nothing and imports nothing heavy."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._slots: dict[Any, int] = {}
        self._folder: Path | None = None
        self._taken: set[str] = set()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        # A worker that replaces a crashed one takes over its device.
        self._slots[node] = next(slot for slot in itertools.count() if slot not in self._slots.values())
        briefing: Json = {"slot": self._slots[node]}
        engine = self._gate.config.pluginmanager.get_plugin("hwmatrix-engine")
        if engine is not None:
            briefing |= engine.briefing(local=bool(node.gateway.spec.popen))
        if node.gateway.spec.popen and (base := compat.base_temp(self._gate.config)):
            self._folder = base / f"hwmatrix-{node.workerinput['testrunuid']}"
            briefing["folder"] = str(self._folder)
        node.workerinput[_KEY] = briefing

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self) -> None:
        for name in (_INVENTORY, _MANIFEST):
            if self._folder is not None and name not in self._taken:
                self._take(name, _read(self._folder / name))
        if self._taken or self._gate.config.pluginmanager.has_plugin("hwmatrix-engine"):
            self._gate.reporter().show_header()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._slots.pop(node, None)
        for name, document in compat.worker_output(node).get(_KEY, {}).items():
            self._take(name, json.loads(document))

    def _take(self, name: str, document: Json | None) -> None:
        if document is not None and name not in self._taken:
            self._taken.add(name)
            reporter = self._gate.reporter()
            (reporter.take_inventory if name == _INVENTORY else reporter.take_manifest)(document)


class Worker:
    def __init__(self, config: pytest.Config, worker_input: Json) -> None:
        self._config = config
        self.briefing: Json = worker_input.get(_KEY, {})
        self.slot: int = self.briefing.get("slot", 0)
        self.count: int = worker_input["workercount"]
        self._folder = Path(self.briefing["folder"]) if "folder" in self.briefing else None

    def shared_inventory(self, detect: Callable[[], Json], patience: float) -> Json:
        """One worker detects for all. The cache can't promise that: it keeps no faults, and may be unwritable."""
        if "inventory" in self.briefing:
            return dict(self.briefing["inventory"])
        if self._folder is not None:
            try:
                (self._folder / "detecting").mkdir(parents=True)
            except OSError:
                deadline = time.monotonic() + patience
                while self._folder.is_dir() and time.monotonic() < deadline:
                    if (inventory := _read(self._folder / _INVENTORY)) is not None:
                        return inventory
                    time.sleep(0.02)
        inventory = detect()
        self._publish(_INVENTORY, inventory)
        return inventory

    def publish_manifest(self, build: Callable[[], Json]) -> None:
        if self._folder is None or not (self._folder / _MANIFEST).exists():
            self._publish(_MANIFEST, build())

    def _publish(self, name: str, document: Json) -> None:
        """By file where possible, since a worker that is interrupted sends no output."""
        text = json.dumps(document)
        if self._folder is not None:
            with contextlib.suppress(OSError):
                write_atomically(self._folder / name, text)
                return
        compat.worker_output(self._config).setdefault(_KEY, {})[name] = text


def _read(path: Path) -> Json | None:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return None
