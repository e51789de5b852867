"""xdist: giving each worker its slot, and sharing one inventory and one list of tests."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._compat import say
from pytest_hwmatrix._model.codec import Json, decode, encode
from pytest_hwmatrix._model.errors import IncompatibleError
from pytest_hwmatrix._model.files import locked, write_atomically
from pytest_hwmatrix._settings import Settings

if TYPE_CHECKING:
    from pytest_hwmatrix._hooks.reporter import Reporter
    from pytest_hwmatrix._model.inventory import Inventory
    from pytest_hwmatrix._probe.detect import CacheEntry, Detected
    from pytest_hwmatrix._state import Context

_KEY = "hwmatrix"
# Fits all vendors' masks, without loading the table of backends into a run that may not use us.
_MASK = re.compile("VISIBLE|AFFINITY_MASK|DEVICE_(SELECTOR|ORDINAL)")
_INVENTORY, _MANIFEST, _FINDINGS = "inventory.json", "manifest.json", "findings.json"
#: A worker's that holds for no other.
_OWN_INVENTORY = "own-inventory.json"


class Controller:
    """Always on under xdist, so it writes nothing and imports nothing heavy. `context` is None until it is used."""

    def __init__(
        self, config: pytest.Config, context: "Context | None", reporter: Callable[[], "Reporter"], *, is_halted: bool
    ) -> None:
        self._config, self._context, self._reporter, self._is_halted = config, context, reporter, is_halted
        self._slots: dict[Any, int] = {}
        self._folder: Path | None = None
        self._taken: set[str] = set()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        # A worker that replaces a crashed one takes over its device.
        self._slots[node] = next(slot for slot in itertools.count() if slot not in self._slots.values())
        given: Json = {"slot": self._slots[node], "halted": self._is_halted, "masks": _masks()}
        node.workerinput[_KEY] = given
        try:
            is_local, base = _compat.is_local(node), _compat.base_temp(self._config)
        except IncompatibleError as error:
            given["error"] = str(error)  # for a worker that turns out to need us
            return
        # Another machine, interpreter or environment may have other devices.
        given["are_alike"] = all(spec.rpartition("*")[2] == "popen" for spec in self._config.getoption("tx"))
        if self._context is not None:
            given["found"] = _document_of(self._context.inventory, self._context.cache)
        if is_local and base is not None:
            self._folder = base / "hwmatrix"
            given["folder"] = str(self._folder)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self) -> None:
        for name in {_INVENTORY, _OWN_INVENTORY, _MANIFEST, _FINDINGS} - self._taken:
            if self._folder is not None and (self._folder / name).exists():
                self._take(name, (self._folder / name).read_bytes())
        if self._taken or self._context is not None:
            self._reporter().show_header()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._slots.pop(node, None)
        for name, document in _compat.output_of_node(node).get(_KEY, {}).items():
            self._take(name, document)

    def _take(self, name: str, document: str | bytes) -> None:
        if name == _MANIFEST and name not in self._taken:
            self._reporter().take_manifest(json.loads(document))
        elif name == _FINDINGS:
            self._reporter().take_findings(json.loads(document))
        elif name not in self._taken:
            self._reporter().take_inventory(_found_in(json.loads(document)).inventory)
        self._taken.add(name)


class Worker:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._given = config, (_compat.worker_input(config) or {}).get(_KEY, {})
        if "error" in self._given:
            raise pytest.UsageError(self._given["error"])
        self.slot: int = self._given.get("slot", 0)
        self.count = _compat.worker_count(config)
        self.is_halted: bool = self._given.get("halted", False)
        self._folder = Path(self._given["folder"]) if "folder" in self._given else None
        #: By its `--tx`, or by a conftest file that gives each worker a mask.
        self.has_own_hardware = not self._given.get("are_alike") or self._given["masks"] != _masks()
        #: Where it meets the other workers, if they see the same devices.
        self.shared_folder = None if self.has_own_hardware else self._folder

    def inventory(self, settings: Settings) -> "Detected":
        """One worker detects for all. The cache can't promise that: it keeps no faults, and may be unwritable."""
        from pytest_hwmatrix._probe.detect import CLEAN_UP_ALLOWANCE, look_up

        if "found" in self._given and (settings.plan is not None or not self.has_own_hardware):
            return _found_in(self._given["found"])
        shared = self.shared_folder
        # The first worker may wait for another run's probe, and then for its own.
        timeout = 2 * (settings.probe_timeout + CLEAN_UP_ALLOWANCE)
        with locked(shared / "inventory.lock", timeout) if shared else contextlib.nullcontext():
            if shared is not None and (shared / _INVENTORY).exists():
                return _found_in(json.loads((shared / _INVENTORY).read_bytes()))
            found = look_up(settings, say=functools.partial(say, self._config))
            document = _document_of(found.inventory, found.cache)
            self._publish(_OWN_INVENTORY if self.has_own_hardware else _INVENTORY, document)
            return found

    def take_manifest(self, manifest: Json) -> None:
        self._publish(_MANIFEST, manifest)

    def take_findings(self, findings: Json) -> None:
        self._publish(_FINDINGS, findings)

    def _publish(self, name: str, document: Json) -> None:
        """By file where possible, since a worker that is interrupted sends no output."""
        text = json.dumps(document)
        if self._folder is not None:
            with contextlib.suppress(OSError):
                write_atomically(self._folder / name, text)
                return
        _compat.worker_output(self._config).setdefault(_KEY, {})[name] = text


def _masks() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _MASK.search(name)}


def _document_of(inventory: "Inventory", cache: "CacheEntry | None") -> Json:
    """Describe a detection for other processes. The environment stays out of it, as that may hold secrets."""
    return {"inventory": encode(inventory), "cached_at": cache.path if cache else None}


def _found_in(document: Json) -> "Detected":
    from pytest_hwmatrix._model.inventory import Inventory
    from pytest_hwmatrix._probe.detect import CacheEntry, Detected

    path = document["cached_at"]
    cache = None if path is None else CacheEntry(path, dict(os.environ))
    return Detected(decode(Inventory, document["inventory"]), cache)
