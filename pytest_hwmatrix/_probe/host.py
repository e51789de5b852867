"""What the kernel and the installed packages show, without loading a driver or importing anything."""

import errno
import glob
import importlib.metadata
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pytest_hwmatrix._model.backends import BACKENDS, spec_of
from pytest_hwmatrix._model.inventory import Card
from pytest_hwmatrix._vendors.lookup import vendor_of

_BUS = "sys/bus/pci/devices"
# A row's `pci_ids` start with the vendor's id.
_BY_PCI_VENDOR = {spec.pci_ids[:4]: spec for spec in BACKENDS.values() if spec.pci_ids}
# Its import queries a cloud metadata server, and its device falls back to the CPU, so it proves no hardware.
_NEVER_LOADED = "torch_xla"


def system_root() -> Path:
    """Return the folder that has /sys, /dev and /proc. HWMATRIX_SYSTEM_ROOT points the readers at a copy."""
    return Path(os.environ.get("HWMATRIX_SYSTEM_ROOT", "/"))


def read_text(path: Path) -> str | None:
    """Return a file's stripped text, or None if it can't be read."""
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return None


def pci_cards() -> tuple[Card, ...]:
    """List the cards on the PCI bus that belong to a backend of the table."""
    return tuple(card for card in map(_read_card, _on_bus()) if card is not None)


def has_pci_bus() -> bool:
    return (system_root() / _BUS).is_dir()


def own_graphics() -> frozenset[str]:
    """Return the PCI addresses of the cards that are part of a processor."""
    addresses = set()
    for folder in _on_bus():
        spec = _BY_PCI_VENDOR.get(_read_id(folder / "vendor"))
        if spec is not None and vendor_of(spec.name).is_in_processor(_read_id(folder / "device")):
            addresses.add(folder.name)
    return frozenset(addresses)


class Nodes(NamedTuple):
    """A backend's nodes under /dev, by whether this process may open them."""

    usable: list[str]
    #: Denied by the file's mode, with EACCES. The user is not in the right group.
    forbidden: list[str]
    #: Denied by a control group's device rules, with EPERM. Schedulers and container runtimes set those.
    withheld: list[str]

    @property
    def given(self) -> int:
        """How many cards this process was given, as far as the nodes tell."""
        return len(self.usable or self.forbidden)


def device_nodes() -> dict[str, Nodes]:
    """List the nodes under /dev of each backend that has any."""
    folder = system_root() / "dev"
    entries = os.listdir(folder) if os.access(folder, os.R_OK) else []
    first_letters = {entry[:3] for entry in entries}
    nodes_by_backend: dict[str, Nodes] = {}
    for name, spec in BACKENDS.items():
        matches = []
        for pattern in spec.nodes:
            # Every run with a cached inventory comes through here, and compiling ten globs would show in its time.
            if pattern[:3] in first_letters:
                matches += glob.glob(pattern, root_dir=folder)
        for node in sorted(matches):
            nodes = nodes_by_backend.setdefault(name, Nodes([], [], []))
            match _error_on_opening(folder / node):
                case errno.EACCES:
                    nodes.forbidden.append(node)
                case errno.EPERM:
                    nodes.withheld.append(node)
                case _:
                    nodes.usable.append(node)
    return nodes_by_backend


def _error_on_opening(node: Path) -> int | None:
    """Return the error number with which opening a node fails, if it does."""
    if os.access(node, os.R_OK | os.W_OK):  # so the `open` below never reaches a driver
        return None
    try:
        os.close(os.open(node, os.O_RDWR))
    except OSError as error:
        return error.errno
    return None


def is_container() -> bool:
    """Whether this process runs in a container, by the marks that their runtimes leave."""
    root = system_root()
    if any((root / mark).exists() for mark in (".dockerenv", "run/.containerenv", ".singularity.d")):
        return True
    if read_text(root / "run/systemd/container") not in (None, "wsl"):  # systemd counts WSL itself as one
        return True
    control_groups = read_text(root / "proc/self/cgroup") or ""
    return "KUBERNETES_PORT" in os.environ or "kubepods" in control_groups


def dev_filesystem() -> str | None:
    """Return the type of the file system at /dev. The kernel's own is "devtmpfs", and a container builds a "tmpfs"."""
    table = read_text(system_root() / "proc/self/mounts") or ""
    mounts = [line.split() for line in table.splitlines()]
    kinds = [fields[2] for fields in mounts if len(fields) > 2 and fields[1] == "/dev"]
    return kinds[-1] if kinds else None


def _on_bus() -> list[Path]:
    """List the sysfs folders of all PCI devices. Each is named by its device's address."""
    return sorted((system_root() / _BUS).glob("*"))


def _read_id(path: Path) -> str:
    return (read_text(path) or "").removeprefix("0x")


def _read_card(folder: Path) -> Card | None:
    """Read a PCI device from its sysfs folder, if it is a card of a backend of the table."""
    vendor_id = _read_id(folder / "vendor")
    row = _BY_PCI_VENDOR.get(vendor_id)
    if row is None:
        return None
    device_id = _read_id(folder / "device")
    class_id = _read_id(folder / "class")
    own_ids = {device_id, f"class:{class_id[:2]}", f"class:{class_id[:4]}"}
    listed_ids = row.pci_ids.split()[1:]
    if own_ids.isdisjoint(listed_ids) or not vendor_of(row.name).is_card(folder.name):
        return None
    spec = spec_of(row.name)
    driver = folder / "driver"
    return Card(
        vendor=spec.vendor or spec.name,
        name=f"{spec.hardware} [{vendor_id}:{device_id}]",
        pci_address=folder.name,
        source="pci",
        kernel_driver=os.path.basename(os.readlink(driver)) if driver.is_symlink() else None,
    )


def is_wsl() -> bool:
    """Whether this is WSL2, where Linux reaches the GPUs through Windows' driver."""
    return (system_root() / "dev/dxg").exists()


class Package(NamedTuple):
    """An installed package that may register a device with torch."""

    #: "module", or "module:function" for an entry point.
    loader: str
    #: Known beforehand only for the table's vendors and for `hw_extra_backends`.
    backend: str | None
    #: Whether a plain `import torch` loads it.
    autoloads: bool

    @property
    def module(self) -> str:
        """Its top-level import name."""
        return _top_level(self.loader)


def _top_level(loader: str) -> str:
    return loader.split(":")[0].split(".")[0].strip()


def vendor_modules(extra_backends: Iterable[str]) -> dict[str, str]:
    """Return the import name of each backend's package. Beyond the table, that is `torch_<device>`."""
    extras = {name: f"torch_{name}" for name in extra_backends if name not in BACKENDS and name.isidentifier()}
    table = {name: spec.module for name, spec in BACKENDS.items() if spec.module}
    return {name: module for name, module in {**table, **extras}.items() if module != _NEVER_LOADED}


def is_installed(module: str) -> bool:
    """Whether a module could be imported. A bare folder of that name, such as `tests/torch/`, does not count."""
    top_level, _, inner = module.partition(".")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the deprecated pynvml distribution warns even when it is only looked for
            spec = importlib.util.find_spec(top_level)
    except ValueError:  # already imported, without a spec
        return top_level in sys.modules
    if spec is None:
        return False
    # The top level of a dotted name may well be a namespace, which has no origin.
    return spec.origin is not None or bool(inner)


def vendor_packages(extra_backends: Iterable[str]) -> list[Package]:
    """List the packages that torch autoloads, and then the installed ones of the other backends."""
    modules = vendor_modules(extra_backends)
    backend_of = {_top_level(module): name for name, module in modules.items()}
    entry_points = importlib.metadata.entry_points(group="torch.backends")
    packages = []
    for loader in dict.fromkeys(entry_point.value for entry_point in entry_points):
        top_level = _top_level(loader)
        if top_level != _NEVER_LOADED:
            packages.append(Package(loader, backend_of.get(top_level), autoloads=True))
    autoloaded_backends = {package.backend for package in packages}
    for name, module in modules.items():
        if name not in autoloaded_backends and is_installed(module):
            packages.append(Package(module, name, autoloads=False))
    return packages
