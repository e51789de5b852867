"""A new probe: the readers run side by side in children, under one deadline, and take no card from another run."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pytest_hwmatrix import _lease, _system
from pytest_hwmatrix._model.backends import BACKENDS, MASK_VARIABLES, NVIDIA
from pytest_hwmatrix._model.codec import decode
from pytest_hwmatrix._model.inventory import Card, Device, Inventory, Source
from pytest_hwmatrix._model.masks import innermost_mask
from pytest_hwmatrix._probe import host
from pytest_hwmatrix._probe.assemble import assemble
from pytest_hwmatrix._probe.host import Package, is_installed, vendor_packages
from pytest_hwmatrix._probe.readings import BackendReading, ManagementReading, Readings
from pytest_hwmatrix._probe.survey import Survey
from pytest_hwmatrix._process.channel import Message
from pytest_hwmatrix._process.child import Child, Forker, stop_all, wait_for_any
from pytest_hwmatrix._process.environment import quiet_environment
from pytest_hwmatrix._settings import Settings
from pytest_hwmatrix._template import torch_template
from pytest_hwmatrix._vendors.lookup import vendor_of
from pytest_hwmatrix._vendors.nvidia import cuda_visible

_SHORT_WAIT = 5.0


def _exclusive_cards(cards: Sequence[Card]) -> list[str]:
    """Of those that the mask leaves."""
    positions = cuda_visible(innermost_mask(NVIDIA, os.environ), [card.uuid for card in cards])
    visible = [cards[position] for position in positions if position is not None]
    exclusive = [card.uuid for card in visible if card.compute_mode == "exclusive"]
    return [_lease.key_of_identity(NVIDIA, uuid) for uuid in exclusive if uuid]


def _busy_cards(inventory: Inventory) -> list[str]:
    return [
        _lease.card_key(inventory, name, device)
        for name, backend in inventory.backends.items()
        for device in backend.faulty
        if device.busy
    ]


@contextlib.contextmanager
def leased_for_probe(
    claim: _lease.Claim, settings: Settings, timeout: float, notify: Callable[[str], None] = lambda _: None
) -> Iterator[bool]:
    """Hold a lease apart from any test's. Yields False if another process still has the cards after `timeout`."""
    is_ours = True
    with contextlib.ExitStack() as undo:
        try:
            if claim.cards:
                queue = _lease.Queue(_lease.lock_folder(settings.lock_dir), follow_link=settings.lock_dir is not None)
                undo.callback(queue.close)
                queue.acquire(claim, timeout, notify)
        except _lease.LeaseTimeoutError:
            is_ours = False
        except (OSError, NotImplementedError):
            pass  # in an unusable folder, no test holds a lease either
        yield is_ours


@contextlib.contextmanager
def _leased(cards: Iterable[str], settings: Settings, say: Callable[[str], None] | None) -> Iterator[None]:
    """Hold these cards alone, if they come free in time. Otherwise the probe finds them busy."""
    claim = _lease.Claim(cards=tuple(cards), exclusive=True, holder=_lease.describe_holder())
    timeout = settings.lock_timeout if say else min(settings.lock_timeout, _SHORT_WAIT)

    def notify(holders: str) -> None:
        if say is not None:
            say(f"the hardware probe waits for {holders}")

    with leased_for_probe(claim, settings, timeout, notify):
        yield


def probe_in_turn(settings: Settings, cards: Sequence[Card], say: Callable[[str], None] | None) -> Survey:
    """Probe, after waiting for the cards that only one process can use, and again for any that were busy."""
    exclusive = _exclusive_cards(cards)
    with _leased(exclusive, settings, say):
        survey = assemble(gather(settings.probe_timeout, settings.extra_backends))
    busy = _busy_cards(survey.inventory)
    if set(busy) <= set(exclusive):
        return survey
    with _leased({*busy, *exclusive}, settings, say):
        return assemble(gather(settings.probe_timeout, settings.extra_backends))


def gather(timeout: float, extra_backends: Iterable[str] = ()) -> Readings:
    """Every child has exited when this returns."""
    nodes = host.device_nodes()
    readings = Readings(
        platform=_system.NAME,
        pci_cards=host.pci_cards(),
        has_pci_bus=host.has_pci_bus(),
        own_graphics=host.own_graphics(),
        nodes={name: own.given for name, own in nodes.items() if own.given},
        withheld=frozenset(name for name, own in nodes.items() if not own.given),
        forbidden=frozenset(name for name, own in nodes.items() if own.forbidden and not own.usable),
        in_container=host.is_container(),
        dev_filesystem=host.dev_filesystem(),
        on_wsl=host.is_wsl(),
        masks={name: os.environ[name] for name in MASK_VARIABLES if name in os.environ},
        torch_installed=is_installed("torch"),
    )
    packages = vendor_packages(extra_backends) if readings.torch_installed else []
    readers: list[_Reader] = [_ManagementReader(readings, manager) for manager in _managers_to_ask(readings)]
    if readings.torch_installed:
        readers += [_TorchReader(readings, package) for package in (None, *packages)]
    start = time.monotonic()
    # Should the import hang, the readers have the other half of the time to show where.
    with torch_template(timeout / 2) if packages else contextlib.nullcontext() as forker:
        _run(readers, timeout, forker, start)
    _note_slot_clash(readings, packages)
    return readings


def _managers_to_ask(readings: Readings) -> Iterator[str]:
    for name, spec in BACKENDS.items():
        is_there = is_installed(spec.manager_package) if spec.manager_package else name in readings.nodes
        if spec.manager and is_there:
            yield spec.manager


def _run(waiting: "list[_Reader]", timeout: float, forker: Forker | None, start: float) -> None:
    deadline = start + timeout
    running: dict[Child, _Reader] = {}
    try:
        while waiting or running:
            while waiting:
                reader = waiting.pop(0)
                running[reader.start(forker)] = reader
                if isinstance(reader, _TorchReader) and reader.remainder is not None:
                    now = time.monotonic()
                    deadline = now + vendor_of(reader.remainder.backend).seconds_for_next_probe(deadline - now, timeout)
            wait_for_any(running, deadline)
            late = time.monotonic() >= deadline
            for child, reader in list(running.items()):
                messages = child.poll()
                for message in messages:
                    reader.take(message)
                if any(message["event"] == "done" for message in messages):
                    failure = None
                elif child.ended:
                    failure = child.ending_with_stderr()
                elif late:
                    failure = f"gave no answer in {timeout:g} s (see --hw-probe-timeout)"
                else:
                    continue
                child.stop()
                del running[child]
                waiting += reader.finish(failure, time_left=not late)
    finally:
        stop_all(running)


def _note_slot_clash(readings: Readings, packages: list[Package]) -> None:
    """Each works alone, but a process has one slot for such backends, so `import torch` trips on the second."""
    autoloaded = {package.loader: package.module for package in packages if package.autoloads}
    claims = [
        (name, autoloaded[reading.loader])
        for name, reading in sorted(readings.backends.items())
        if reading.loader in autoloaded and reading.count and vendor_of(name).takes_extension_slot()
    ]
    for name, module in claims[1:]:
        readings.import_breakers.setdefault(module, f"{name} and {claims[0][0]} can't be loaded in one process")


@dataclass
class _ManagementReader:
    readings: Readings
    name: str

    def start(self, forker: Forker | None) -> Child:
        return Child(f"pytest_hwmatrix._probe.read_{self.name}:main", None, quiet_environment())

    def take(self, message: Message) -> None:
        self.readings.management[self.name] = decode(ManagementReading, message["reading"])

    def finish(self, failure: str | None, *, time_left: bool) -> "list[_Reader]":
        if failure is not None:
            source = Source(state="failed", detail=f"its probe {failure}")
            self.readings.management[self.name] = ManagementReading(source=source)
        return []


class _Counted(NamedTuple):
    """Devices of one backend that have been counted, and are to be checked."""

    backend: str
    indices: list[int]


@dataclass
class _TorchReader:
    """One child that reads the built-in backends (`package` is None), or one vendor's."""

    readings: Readings
    package: Package | None
    #: Set when this child only checks some devices of a backend that another child has counted.
    remainder: _Counted | None = None
    #: The last message, which tells what the child was doing when it died.
    last: Message = field(default_factory=dict)
    counted: list[str] = field(default_factory=list)

    def start(self, forker: Forker | None) -> Child:
        environment = quiet_environment()
        job: dict[str, Any] = {"loader": None, "backend": None, "indices": None}
        if self.package is not None:
            job |= {"loader": self.package.loader, "backend": self.package.backend}
            environment |= vendor_of(self.package.backend or "").probe_variables
        if self.remainder is not None:
            backend, indices = self.remainder
            indices = vendor_of(backend).usable_together(indices)
            environment |= vendor_of(backend).binding_by_name(indices[0], self._reading(backend).mask_names)
            job |= {"backend": backend, "indices": indices}
        return Child("pytest_hwmatrix._probe.read_torch:main", job, environment, forker=forker)

    def take(self, message: Message) -> None:
        self.last = message
        match message["event"]:
            case "build":
                self.readings.built_in = message["build"]["backend"]
                self.readings.versions = message["build"]["versions"]
                self.readings.torch_archs = tuple(message["build"]["archs"])
                self.readings.host_collectives = tuple(message["build"]["host_collectives"])
            case "import-error":
                self._package_failed(message["error"]).import_error = message["error"]
            case "counted":
                self._take_count(message)
            case "device":
                device = decode(Device, message["device"])
                self._reading(message["backend"]).devices[device.index] = device
            case "peers" if message["pairs"] is not None:
                self._reading(message["backend"]).peers = tuple((i, j) for i, j in message["pairs"])

    def finish(self, failure: str | None, *, time_left: bool) -> "list[_Reader]":
        """Records how the child ended, and returns the readers that carry on its work."""
        if failure is not None:
            self._blame(failure)
        work = [self.remainder] if self.remainder else [_Counted(name, self._indices(name)) for name in self.counted]
        return [reader for devices in work for reader in self._carry_on(devices, failure, time_left=time_left)]

    def _carry_on(self, work: _Counted, failure: str | None, *, time_left: bool) -> "list[_Reader]":
        """The readers for those that are still unchecked. If none can help, the devices are marked instead."""
        devices = self._reading(work.backend).devices
        unchecked = [index for index in work.indices if index not in devices]
        got_nowhere = self.remainder is not None and unchecked == work.indices
        if got_nowhere or not time_left:
            problem = f"not checked, because the probe {failure or 'could not load its package again'}"
            devices.update({index: Device(index=index, problem=problem) for index in unchecked})
            return []
        shares = vendor_of(work.backend).share_among_probes(unchecked)
        return [_TorchReader(self.readings, self.package, _Counted(work.backend, share)) for share in shares if share]

    def _take_count(self, message: Message) -> None:
        name = message["backend"]
        if self._reading(name).count:
            return  # another package has already found these devices
        self.counted.append(name)
        reading = self.readings.backends[name] = BackendReading(
            loader=self.package and self.package.loader,
            **{key: message[key] for key in ("count", "error", "registered", "collective")},
        )
        reading.mask_names = vendor_of(name).mask_names(self.readings.masks, message["count"], host.system_root())
        reading.count = vendor_of(name).count_usable(message["count"], reading.mask_names)

    def _blame(self, failure: str) -> None:
        event = self.last.get("event")
        if event == "checking":
            index = self.last["index"]
            device = decode(Device, self.last.get("device", {"index": index}))
            self._reading(self.last["backend"]).devices[index] = replace(device, problem=f"its probe {failure}")
        elif self.remainder is not None:
            return
        elif event == "counting":
            self._reading(self.last["backend"]).failure = f"the probe {failure} while it counted the devices"
        elif event is None and self.package is None:
            self.readings.torch_failure = f"the probe {failure} while it imported torch"
        elif event == "loading" and self.package is not None:
            text = f"the probe {failure} while it imported {self.package.module}"
            self._package_failed(text).failure = text
        elif event is None and self.package is not None:
            self._own_reading().failure = f"the probe {failure} while it imported torch"

    def _package_failed(self, error: str) -> BackendReading:
        assert self.package is not None
        if self.package.autoloads:
            self.readings.import_breakers[self.package.module] = error
        return self._own_reading()

    def _own_reading(self) -> BackendReading:
        """A package that failed before it registered anything is known by its import name."""
        assert self.package is not None
        reading = self._reading(self.package.backend or self.package.module.removeprefix("torch_").lower())
        reading.loader = reading.loader or self.package.loader
        return reading

    def _reading(self, backend: str) -> BackendReading:
        return self.readings.backends.setdefault(backend, BackendReading())

    def _indices(self, backend: str) -> list[int]:
        return list(range(self._reading(backend).count or 0))


_Reader = _ManagementReader | _TorchReader
