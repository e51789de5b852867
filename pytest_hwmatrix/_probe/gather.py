"""Takes a machine's raw readings. The readers run side by side in children, under one deadline."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pytest_hwmatrix import _system
from pytest_hwmatrix._model.backends import BACKENDS, MASK_VARIABLES
from pytest_hwmatrix._model.codec import decode
from pytest_hwmatrix._model.inventory import Device, Source
from pytest_hwmatrix._probe import host
from pytest_hwmatrix._probe.host import Package, is_installed, vendor_packages
from pytest_hwmatrix._probe.readings import BackendReading, ManagementReading, Readings
from pytest_hwmatrix._process.channel import Message
from pytest_hwmatrix._process.child import Child, Forker, stop_all, wait_for_any
from pytest_hwmatrix._process.environment import quiet_environment
from pytest_hwmatrix._template import torch_template
from pytest_hwmatrix._vendors.lookup import vendor_of


def gather(timeout: float, extra_backends: Iterable[str] = ()) -> Readings:
    """Take all readings of this machine. Every child has exited when this returns."""
    nodes = host.device_nodes()
    readings = Readings(
        platform=_system.NAME,
        pci_cards=host.pci_cards(),
        has_pci_bus=host.has_pci_bus(),
        own_graphics=host.own_graphics(),
        nodes={name: nodes[name].given for name in nodes if nodes[name].given},
        withheld=frozenset(name for name in nodes if not nodes[name].given),
        forbidden=frozenset(name for name in nodes if nodes[name].forbidden and not nodes[name].usable),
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
    template = torch_template(timeout / 2) if packages else contextlib.nullcontext()
    with template as forker:
        _run_readers(readers, timeout, forker, start)
    _note_slot_clash(readings, packages)
    return readings


def _managers_to_ask(readings: Readings) -> Iterator[str]:
    """Yield the management libraries whose Python package is installed. One without a package needs nodes."""
    for name, spec in BACKENDS.items():
        is_there = is_installed(spec.manager_package) if spec.manager_package else name in readings.nodes
        if spec.manager and is_there:
            yield spec.manager


def _run_readers(waiting: "list[_Reader]", timeout: float, forker: Forker | None, start: float) -> None:
    """Run each reader in a child, and then those that carry on its work, until all are done or the time is up."""
    deadline = start + timeout
    running: dict[Child, _Reader] = {}
    try:
        while waiting or running:
            while waiting:
                reader = waiting.pop(0)
                child = reader.start(forker)
                running[child] = reader
                if isinstance(reader, _TorchReader) and reader.remainder is not None:
                    vendor = vendor_of(reader.remainder.backend)
                    now = time.monotonic()
                    deadline = now + vendor.seconds_for_next_probe(deadline - now, timeout)
            wait_for_any(running, deadline)
            is_late = time.monotonic() >= deadline
            for child, reader in list(running.items()):
                messages = child.poll()
                for message in messages:
                    reader.handle(message)
                if any(message["event"] == "done" for message in messages):
                    failure = None
                elif child.ended:
                    failure = child.ending_with_stderr()
                elif is_late:
                    failure = f"gave no answer in {timeout:g} s (see --hw-probe-timeout)"
                else:
                    continue
                child.stop()
                del running[child]
                waiting += reader.finish(failure, has_time_left=not is_late)
    finally:
        stop_all(running)


def _note_slot_clash(readings: Readings, packages: list[Package]) -> None:
    """Note the autoloaded packages that work alone, but that `import torch` can't load together.

    A process has one slot for a device that is not built in, so the import trips on the second such package.
    """
    autoloaded = {package.loader: package.module for package in packages if package.autoloads}
    slot_owner = None
    for name, reading in sorted(readings.backends.items()):
        if reading.loader not in autoloaded or not reading.count or not vendor_of(name).takes_extension_slot():
            continue
        if slot_owner is None:
            slot_owner = name
        else:
            module = autoloaded[reading.loader]
            readings.import_breakers.setdefault(module, f"{name} and {slot_owner} can't be loaded in one process")


@dataclass
class _ManagementReader:
    """Records what one child reads from a management library, such as NVML."""

    readings: Readings
    name: str

    def start(self, forker: Forker | None) -> Child:
        return Child(f"pytest_hwmatrix._probe.read_{self.name}:main", None, quiet_environment())

    def handle(self, message: Message) -> None:
        self.readings.management[self.name] = decode(ManagementReading, message["reading"])

    def finish(self, failure: str | None, *, has_time_left: bool) -> "list[_Reader]":
        """Record how the child ended. No other reader carries on its work."""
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
    """Records what one child reads from torch about a vendor's package, or without one about the built-in backends."""

    readings: Readings
    package: Package | None
    #: Set when this child only checks some devices of a backend that another child has counted.
    remainder: _Counted | None = None
    #: The last message, which tells what the child was doing when it died.
    last_message: Message = field(default_factory=dict)
    #: The backends whose devices this child has counted.
    counted: list[str] = field(default_factory=list)

    def start(self, forker: Forker | None) -> Child:
        """Start the child, which runs `read_torch.main`."""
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

    def handle(self, message: Message) -> None:
        """Record one of the child's messages in the readings."""
        self.last_message = message
        match message["event"]:
            case "build":
                build = message["build"]
                self.readings.built_in = build["backend"]
                self.readings.versions = build["versions"]
                self.readings.torch_archs = tuple(build["archs"])
                self.readings.host_collectives = tuple(build["host_collectives"])
            case "import-error":
                self._note_import_breaker(message["error"])
                self._own_reading().import_error = message["error"]
            case "counted":
                self._record_count(message)
            case "device":
                device = decode(Device, message["device"])
                self._reading(message["backend"]).devices[device.index] = device
            case "peers" if message["pairs"] is not None:
                self._reading(message["backend"]).peers = tuple((first, second) for first, second in message["pairs"])

    def finish(self, failure: str | None, *, has_time_left: bool) -> "list[_Reader]":
        """Record how the child ended, and return the readers that carry on its work."""
        if failure is not None:
            self._blame(failure)
        if self.remainder is not None:
            return self._carry_on(self.remainder, failure, has_time_left=has_time_left)
        successors: list[_Reader] = []
        for backend in self.counted:
            count = self._reading(backend).count or 0
            work = _Counted(backend, list(range(count)))
            successors += self._carry_on(work, failure, has_time_left=has_time_left)
        return successors

    def _carry_on(self, work: _Counted, failure: str | None, *, has_time_left: bool) -> "list[_Reader]":
        """Return readers for the devices that are still unchecked. If none can help, mark the devices faulty."""
        devices = self._reading(work.backend).devices
        unchecked = [index for index in work.indices if index not in devices]
        got_nowhere = self.remainder is not None and unchecked == work.indices
        if got_nowhere or not has_time_left:
            problem = f"not checked, because the probe {failure or 'could not load its package again'}"
            devices.update({index: Device(index=index, problem=problem) for index in unchecked})
            return []
        shares = vendor_of(work.backend).share_among_probes(unchecked)
        return [_TorchReader(self.readings, self.package, _Counted(work.backend, share)) for share in shares if share]

    def _record_count(self, message: Message) -> None:
        """Start a backend's reading, now that the child has counted its devices."""
        name = message["backend"]
        if self._reading(name).count:
            return  # another package has already found these devices
        self.counted.append(name)
        vendor = vendor_of(name)
        mask_names = vendor.mask_names(self.readings.masks, message["count"], host.system_root())
        self.readings.backends[name] = BackendReading(
            loader=self.package.loader if self.package else None,
            count=vendor.count_usable(message["count"], mask_names),
            error=message["error"],
            registered=message["registered"],
            collective=message["collective"],
            mask_names=mask_names,
        )

    def _blame(self, failure: str) -> None:
        """Charge a crash or a hang to whatever the child was working on: a device, a backend, a package or torch."""
        message = self.last_message
        event = message.get("event")
        if event == "checking":
            index = message["index"]
            device = decode(Device, message.get("device", {"index": index}))
            self._reading(message["backend"]).devices[index] = replace(device, problem=f"its probe {failure}")
        elif self.remainder is not None:
            return  # `_carry_on` marks the devices that it has not reached
        elif event == "counting":
            self._reading(message["backend"]).failure = f"the probe {failure} while it counted the devices"
        elif event == "loading" and self.package is not None:
            problem = f"the probe {failure} while it imported {self.package.module}"
            self._note_import_breaker(problem)
            self._own_reading().failure = problem
        elif event is None:
            problem = f"the probe {failure} while it imported torch"
            if self.package is None:
                self.readings.torch_failure = problem
            else:
                self._own_reading().failure = problem

    def _note_import_breaker(self, error: str) -> None:
        """Note that the package has failed to load, if that also makes a plain `import torch` fail."""
        assert self.package is not None
        if self.package.autoloads:
            self.readings.import_breakers[self.package.module] = error

    def _own_reading(self) -> BackendReading:
        """Return the reading of the package's backend.

        A package that failed before it registered anything is known by its import name.
        """
        assert self.package is not None
        reading = self._reading(self.package.backend or self.package.module.removeprefix("torch_").lower())
        reading.loader = reading.loader or self.package.loader
        return reading

    def _reading(self, backend: str) -> BackendReading:
        return self.readings.backends.setdefault(backend, BackendReading())


_Reader = _ManagementReader | _TorchReader
