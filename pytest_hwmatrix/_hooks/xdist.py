"""Under xdist, gives each worker its slot, and shares one inventory and one list of tests.

Every xdist controller loads this module, so it imports the rest only for a run that uses the plugin.
"""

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
# The documents that workers publish.
_INVENTORY = "inventory.json"
_MANIFEST = "manifest.json"
_NOTES = "notes.json"
#: The inventory of a worker that has hardware of its own.
_OWN_INVENTORY = "own-inventory.json"


class Controller:
    """The plugin of xdist's controller. It tells the workers their slots, and takes the documents that they publish.

    It is on in every run, so it writes no file. `context` is None unless an option has started the plugin.
    """

    def __init__(
        self, config: pytest.Config, context: "Context | None", reporter: Callable[[], "Reporter"], *, is_halted: bool
    ) -> None:
        self._config = config
        self._context = context
        self._reporter = reporter
        self._is_halted = is_halted
        #: By worker, a number that decides which devices it gets.
        self._slots: dict[Any, int] = {}
        self._folder: Path | None = None
        self._taken: set[str] = set()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Give a new worker its slot, and all that the controller knows."""
        # A worker that replaces a crashed one takes over its device.
        self._slots[node] = next(slot for slot in itertools.count() if slot not in self._slots.values())
        given: Json = {"slot": self._slots[node], "halted": self._is_halted, "masks": _masks()}
        node.workerinput[_KEY] = given
        try:
            is_local = _compat.is_local(node)
            base = _compat.base_temp(self._config)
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
        for name in {_INVENTORY, _OWN_INVENTORY, _MANIFEST, _NOTES} - self._taken:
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
        """Hand a worker's document to the reporter. Of a manifest or an inventory, only the first counts."""
        if name == _MANIFEST and name not in self._taken:
            self._reporter().take_manifest(json.loads(document))
        elif name == _NOTES:
            self._reporter().take_collection_notes(json.loads(document))
        elif name not in self._taken:
            self._reporter().take_inventory(_found_in(json.loads(document)).inventory)
        self._taken.add(name)


class Worker:
    """An xdist worker's side: what the controller has told it, and how it publishes documents in return."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        worker_input = _compat.worker_input(config) or {}
        self._given = worker_input.get(_KEY, {})
        if "error" in self._given:
            raise pytest.UsageError(self._given["error"])
        self.slot: int = self._given.get("slot", 0)
        self.count = _compat.worker_count(config)
        self.is_halted: bool = self._given.get("halted", False)
        self._folder = Path(self._given["folder"]) if "folder" in self._given else None
        #: Its `--tx` may give it other hardware, and so may a conftest file that sets a mask for each worker.
        self.has_own_hardware = not self._given.get("are_alike") or self._given["masks"] != _masks()
        #: The folder that it shares with the other workers, if they see the same devices.
        self.shared_folder = None if self.has_own_hardware else self._folder

    def inventory(self, settings: Settings) -> "Detected":
        """Return the machine's inventory, which one worker detects for all.

        The cache can't promise that, since it keeps no faults and may be unwritable.
        """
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

    def take_collection_notes(self, notes: Json) -> None:
        self._publish(_NOTES, notes)

    def _publish(self, name: str, document: Json) -> None:
        """Pass a document to the controller. That is by file where possible: an interrupted worker sends no output."""
        text = json.dumps(document)
        if self._folder is not None:
            with contextlib.suppress(OSError):
                write_atomically(self._folder / name, text)
                return
        _compat.worker_output(self._config).setdefault(_KEY, {})[name] = text


def _masks() -> dict[str, str]:
    """Return the variables that hide devices from this process."""
    return {name: value for name, value in os.environ.items() if _MASK.search(name)}


def _document_of(inventory: "Inventory", cache: "CacheEntry | None") -> Json:
    """Describe a detection for other processes. The environment stays out of it, as that may hold secrets."""
    return {"inventory": encode(inventory), "cached_at": cache.path if cache else None}


def _found_in(document: Json) -> "Detected":
    """Read what `_document_of` has written."""
    from pytest_hwmatrix._model.inventory import Inventory
    from pytest_hwmatrix._probe.detect import CacheEntry, Detected

    path = document["cached_at"]
    cache = None if path is None else CacheEntry(path, dict(os.environ))
    return Detected(decode(Inventory, document["inventory"]), cache)
