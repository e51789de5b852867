"""The inventory of this machine, from a new probe or from the cache. Trouble there costs a probe and nothing else."""

import contextlib
import dataclasses
import hashlib
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pytest_hwmatrix._model.backends import BACKENDS, NVIDIA, SIMULATION_VARIABLE
from pytest_hwmatrix._model.codec import decode, encode
from pytest_hwmatrix._model.files import locked, remove_abandoned, write_atomically
from pytest_hwmatrix._model.inventory import SCHEMA, Card, Inventory
from pytest_hwmatrix._probe import host
from pytest_hwmatrix._probe.host import vendor_modules
from pytest_hwmatrix._probe.survey import Survey, inventory_for
from pytest_hwmatrix._settings import Settings

# Beyond the deadline, the time that the process whose turn it is may need to stop its children.
CLEAN_UP_ALLOWANCE = 15.0
_STATE_TIMEOUT = 20.0
EXPIRY = 3600.0
_VARIABLE_PREFIXES = (
    *(prefix for spec in BACKENDS.values() for prefix in (*spec.prefixes, *spec.masks)),
    *("TORCH_", "PYTORCH_", "LD_LIBRARY_PATH", "LD_PRELOAD", "DYLD_", "HWMATRIX_SYSTEM_ROOT"),
)
_VARIABLE_SUFFIX = "_VISIBLE_DEVICES"
_KERNEL_MODULES = [name for spec in BACKENDS.values() for name in spec.kernel_modules]
_INSTALL_MARKS = (".dist-info", ".egg-info", ".egg-link", ".pth")


class CacheEntry(NamedTuple):
    """The file from which an inventory was read, and the environment for which it holds."""

    path: str
    environment: Mapping[str, str]

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path)


class Detected(NamedTuple):
    """A run's inventory, and where it is from."""

    inventory: Inventory
    #: Set if an earlier run has probed it, so that the hardware may have gone bad since.
    cache: CacheEntry | None = None
    #: The backends with hardware that was never set up, whatever their status.
    never_set_up: tuple[str, ...] = ()


def detect(settings: Settings, *, refresh: bool = False) -> Inventory:
    return look_up(settings, refresh=refresh).inventory


def look_up(settings: Settings, *, refresh: bool = False, say: Callable[[str], None] | None = None) -> Detected:
    """Detect the machine. A caller that can `say` why nothing happens waits for cards as long as a test would."""
    remove_abandoned()
    if os.environ.get(SIMULATION_VARIABLE):
        from pytest_hwmatrix._model.simulation import active_simulation

        return Detected(active_simulation().machine)
    folder = cache_folder(settings)
    cards, links = _nvml_state(settings.probe_timeout)

    def probe() -> Survey:
        from pytest_hwmatrix._probe.assemble import nvlink_pairs, with_lost_links
        from pytest_hwmatrix._probe.probe import probe_in_turn

        survey = probe_in_turn(settings, cards, say)
        if folder is None:
            return survey
        remove_expired(folder)
        seen = links_since_boot(folder, this_boot(), nvlink_pairs(survey.inventory))
        return dataclasses.replace(survey, inventory=with_lost_links(survey.inventory, seen))

    cache = None
    if folder is None:
        survey = probe()
    else:
        path = folder / f"inventory-{fingerprint(settings.extra_backends, (cards, links))}.json"
        survey, is_cached = read_or_probe(
            path,
            probe,
            timeout=settings.probe_timeout + CLEAN_UP_ALLOWANCE,
            refresh=refresh or settings.refresh,
            keep=lambda survey: is_cacheable(inventory_for(survey, settings, os.environ)),
        )
        if is_cached:
            cache = CacheEntry(str(path), dict(os.environ))
    return Detected(inventory_for(survey, settings, os.environ), cache, tuple(survey.if_meant))


def _nvml_state(timeout: float) -> tuple[tuple[Card, ...], object]:
    """(the cards' modes, the state of their links), which are part of the cache's key."""
    if NVIDIA not in host.device_nodes():
        return (), None
    from pytest_hwmatrix._process.child import NoAnswerError, ask
    from pytest_hwmatrix._process.environment import quiet_environment

    target = "pytest_hwmatrix._probe.read_nvml:changeable_state"
    try:
        answer = ask(target, None, quiet_environment(), min(timeout, _STATE_TIMEOUT))
    except NoAnswerError:  # the probe says what is wrong with NVML
        return (), None
    return tuple(decode(Card, card) for card in answer["cards"]), answer["links"]


def is_cacheable(inventory: Inventory) -> bool:
    """Faults are never cached: they may pass, and someone may be repairing them right now."""
    return not (
        inventory.evidence != "real"
        or any(backend.status == "broken" or backend.faulty for backend in inventory.backends.values())
        or any(source.state in ("failed", "mismatch") for source in inventory.sources.values())
        or any(card.problem for card in inventory.cards)
        or any(link.problem for link in inventory.links)
    )


def cache_folder(settings: Settings) -> Path | None:
    """None for a user without a home folder, as in a container that runs under an arbitrary id."""
    if settings.cache_dir:
        return Path(settings.cache_dir)
    import platformdirs

    try:
        folder = platformdirs.user_cache_path("pytest-hwmatrix", appauthor=False)
    except RuntimeError:
        return None
    return folder if folder.is_absolute() else None


def read_or_probe(
    path: Path,
    probe: Callable[[], Survey],
    *,
    timeout: float,
    refresh: bool = False,
    keep: Callable[[Survey], bool] = lambda _: True,
) -> tuple[Survey, bool]:
    """Return a survey, and whether it is from an earlier run. Only one that the caller would `keep` is read.

    One process probes at a time, and those that have waited for it read its answer.
    """
    if not refresh and (survey := read_cached(path)) and keep(survey):
        return survey, True
    with locked(path.parent / "probe.lock", timeout):
        if not refresh and (survey := read_cached(path)) and keep(survey):
            return survey, False
        survey = probe()
        with contextlib.suppress(OSError):
            if keep(survey):
                write_atomically(path, json.dumps(encode(survey)))
            else:
                path.unlink(missing_ok=True)  # or an older, healthy answer would outlive this one
        return survey, False


def read_cached(path: Path) -> Survey | None:
    try:
        if not -1 < time.time() - path.stat().st_mtime < EXPIRY:
            return None
        survey = decode(Survey, json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError):
        return None
    return survey if survey.inventory.schema == SCHEMA and "cpu" in survey.inventory.backends else None


def remove_expired(folder: Path) -> None:
    for path in folder.glob(f"inventory-{'[0-9a-f]' * 32}.json"):  # the folder may hold the user's recordings too
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > EXPIRY:
                path.unlink()


def links_since_boot(folder: Path, boot: str, now: set[str]) -> set[str]:
    """Adds those that are up `now`, and returns all."""
    path, seen = folder / f"links-{hashlib.sha256(boot.encode()).hexdigest()[:32]}.txt", set()
    with contextlib.suppress(OSError, UnicodeError):
        seen = set(path.read_text(encoding="utf-8").splitlines())
    if not now <= seen:
        with contextlib.suppress(OSError):
            write_atomically(path, "\n".join(sorted(seen | now)))
    return seen | now


def fingerprint(extra_backends: Iterable[str], nvml_state: object = ()) -> str:
    root = host.system_root()
    variables = sorted(
        item for item in os.environ.items() if item[0].startswith(_VARIABLE_PREFIXES) or _VARIABLE_SUFFIX in item[0]
    )
    libraries = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    parts = (
        this_boot(),
        # Containers and scheduler jobs on one host may each be given other cards.
        host.read_text(root / "proc/self/cgroup"),
        (sys.executable, sys.version),
        _packages(extra_backends),
        variables,
        nvml_state,
        host.read_text(root / "proc/driver/nvidia/version"),
        [host.read_text(root / "sys/module" / name / "version") for name in _KERNEL_MODULES],
        _stamp(str(root / "etc/ld.so.cache")),
        [_stamp(os.path.join(folder, "libnvidia-ml.so.1")) for folder in libraries if folder],
        host.device_nodes(),
        host.is_container(),
        _listing(str(root / "sys/bus/pci/devices")),
    )
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def this_boot() -> str:
    boot = host.read_text(host.system_root() / "proc/sys/kernel/random/boot_id") or _boot_time()
    return f"{socket.gethostname()} {boot}"


def _boot_time() -> int:
    import psutil

    return int(psutil.boot_time()) // 60  # it wavers by a second on Windows


def _packages(extra_backends: Iterable[str]) -> list[object]:
    """Only folders that hold packages count, so that pytest and the command share one entry."""
    modules = {"torch", "pynvml", "amdsmi", "sitecustomize"}
    modules |= {module.split(".")[0] for module in vendor_modules(extra_backends).values()}
    found: list[object] = []
    for folder in dict.fromkeys(os.path.abspath(entry) for entry in sys.path):
        for name in _listing(folder):
            if name.endswith(_INSTALL_MARKS):
                found.append((folder, name, _stamp(os.path.join(folder, name))))
            elif name.removesuffix(".py") in modules:
                source = name if name.endswith(".py") else os.path.join(name, "__init__.py")
                found.append((folder, name, _stamp(os.path.join(folder, source))))
    return found


def _listing(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
