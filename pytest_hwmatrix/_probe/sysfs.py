"""Cards as the kernel shows them, with no driver or vendor package needed. Finds nothing outside Linux."""

import glob
import os
import re
from pathlib import Path

from pytest_hwmatrix._model.backends import BACKENDS, spec_of
from pytest_hwmatrix._model.inventory import Card

_DISPLAY, _COPROCESSOR, _ACCELERATOR = "03", "0b40", "12"
# Vendors also use their ids for bridges, audio and network cards, so each needs classes or device ids.
_BY_CLASS = {
    "10de": ("cuda", (_DISPLAY,)),
    "1002": ("rocm", (_DISPLAY, _ACCELERATOR)),
    "8086": ("xpu", (_DISPLAY,)),
    "1da3": ("hpu", (_ACCELERATOR,)),
    "19e5": ("npu", (_ACCELERATOR,)),
    "cabc": ("mlu", (_ACCELERATOR, _COPROCESSOR)),
    "1ed5": ("musa", (_DISPLAY, _ACCELERATOR)),
}
_BY_DEVICE = {
    "1d0f": ("neuron", ("7064", "7065", "7066", "7067", "7164", "7264", "7364", "7564", "7565")),
    "1ae0": ("tpu", ("0027", "0056", "005e", "0062", "0063", "006f", "0076")),
    "1da3": ("hpu", ("1000", "1010", "1020", "1060", "1063")),
    "19e5": ("npu", ("d801", "d802", "d803")),
    "cabc": ("mlu", ("0270", "0370")),
    "1ed5": ("musa", ("0222", "0323", "0327", "0328")),
}
_ON_ROOT_BUS = re.compile(r"0000:00:02\.\d")


def system_root() -> Path:
    """HWMATRIX_SYSTEM_ROOT points the readers at a copy of /sys, /dev and /proc."""
    return Path(os.environ.get("HWMATRIX_SYSTEM_ROOT", "/"))


def read_text(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return None


def pci_cards() -> tuple[Card, ...]:
    folders = sorted(glob.glob(os.path.join(glob.escape(str(system_root())), "sys/bus/pci/devices/*")))
    return tuple(card for card in map(_read_card, map(Path, folders)) if card is not None)


def device_nodes() -> dict[str, list[str]]:
    """For each backend that has any, its nodes under /dev."""
    folder = system_root() / "dev"
    entries = " " + " ".join(os.listdir(folder) if os.access(folder, os.R_OK) else ())

    def matching(pattern: str) -> list[str]:
        # Every warm run comes through here, and compiling ten globs would show in its time.
        return glob.glob(pattern, root_dir=folder) if f" {pattern[:3]}" in entries else []

    found = {
        name: sorted(node for pattern in spec.nodes for node in matching(pattern)) for name, spec in BACKENDS.items()
    }
    return {name: nodes for name, nodes in found.items() if nodes}


def _read_card(folder: Path) -> Card | None:
    vendor = (read_text(folder / "vendor") or "").removeprefix("0x")
    if vendor not in _BY_CLASS and vendor not in _BY_DEVICE:
        return None
    device, kind = ((read_text(folder / name) or "").removeprefix("0x") for name in ("device", "class"))
    backend, devices = _BY_DEVICE.get(vendor, ("", ()))
    if device not in devices:
        backend, classes = _BY_CLASS.get(vendor, ("", ()))
        if not kind.startswith(classes):
            return None
    if backend == "xpu" and _ON_ROOT_BUS.fullmatch(folder.name):
        return None  # integrated graphics: nearly every Intel laptop has it, and torch supports few
    driver = folder / "driver"
    return Card(
        vendor=spec_of(backend).vendor or backend,
        name=f"{spec_of(backend).hardware} [{vendor}:{device}]",
        pci_address=folder.name,
        source="pci",
        kernel_driver=os.path.basename(os.readlink(driver)) if driver.is_symlink() else None,
    )
