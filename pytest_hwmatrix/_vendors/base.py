"""The questions to which a vendor may have its own answer. The answers here suit a backend that follows CUDA's API."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pytest_hwmatrix._model.backends import BACKENDS, spec_of
from pytest_hwmatrix._model.inventory import Card, Device, Inventory, Source
from pytest_hwmatrix._model.needs import DTYPES, EMULATED, FLOAT8, NATIVE, SUPPORTED

FP8 = ("float8_e4m3fn", "float8_e5m2")
WIDE = ("float64", "complex128")
ALL_BUT_FLOAT8 = tuple(name for name in DTYPES if name not in FLOAT8)


class Machine(NamedTuple):
    """A description for `--hw-plan`, from published facts."""

    summary: str
    cards: int = 0
    model: str = ""
    memory_gib: float = 0
    arch: str | None = None
    #: How many fast links join two cards.
    links: Callable[[int, int], int] = lambda one, other: 0
    switched: bool = False
    peer_access: bool = True
    #: The float8 types that it is known to compute in.
    float8: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()


class Cooldown(NamedTuple):
    """A collective library that does not start for a while after processes have ended without closing it."""

    #: What its error then contains.
    error: str
    seconds: float


class Vendor:
    backend = ""
    machines: Mapping[str, Machine] = {}
    #: The software on those machines.
    versions: Mapping[str, str] = {}
    #: The kind of link between two of their cards: (with fast links, without).
    link_kinds = ("unknown", "unknown")
    #: The dtypes that some of its devices only emulate.
    may_emulate: tuple[str, ...] = ("bfloat16", *FLOAT8)
    #: The dtypes that all of its devices compute in.
    always_has: tuple[str, ...] = ("float32", "float16", "int32")
    #: The first architecture that has each dtype in hardware, if that is how it is known.
    native_from: Mapping[str, tuple[int, ...]] = {}
    #: For a card that this torch has no kernels for. None where torch does not list its kernels.
    kernel_advice: str | None = None
    #: For a device that fails its check.
    fault_advice = "Look for the driver's errors in `dmesg`, check the card's power and seating, and reboot."
    #: What its runtime gives for the UUID of a card that has none, beside all zeros.
    placeholder_uuid: str | None = None
    #: Set in the probe only.
    probe_variables: Mapping[str, str] = {}
    cooldown: Cooldown | None = None
    #: Kernel drivers that can drive a screen with its cards, but through which torch can't compute.
    display_drivers: tuple[str, ...] = ()

    def is_built_into(self, torch: Any) -> bool:
        return False

    def is_card(self, pci_address: str) -> bool:
        """Of one that has the ids in the table."""
        return True

    def is_passed_through(self, card: Card) -> bool:
        """Whether the host has set this card aside for a virtual machine."""
        return card.kernel_driver in ("vfio-pci", "pci-stub", "pciback")

    def is_in_processor(self, pci_device_id: str) -> bool:
        return False

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        """How to read the fields of a `Device` that its properties lack, or give otherwise."""
        return {}

    def support(self, dtype: str, arch: str | None, ask: Callable[[], bool | None]) -> str:
        """How well a device computes in a dtype, for the probe and plans alike. `ask` is `runtime_says_native`."""
        native = self.is_native(dtype, arch) if dtype in self.may_emulate else True
        native = ask() if native is None else native
        return SUPPORTED if native is None else NATIVE if native else EMULATED

    def is_native(self, dtype: str, arch: str | None) -> bool | None:
        """Of one of `may_emulate`. None where the architecture does not tell."""
        if not self.native_from or arch is None:
            return None
        return dtype in self.native_from and tuple(map(int, arch.split("."))) >= self.native_from[dtype]

    def runtime_says_native(self, api: Any, dtype: str) -> bool | None:
        """`api` is `torch.<device>`."""
        return bool(api.is_bf16_supported()) if dtype == "bfloat16" else None

    def why_unused(self, device: Device, torch_archs: Sequence[str]) -> str | None:
        """Say why a device that has failed its check was never meant to compute, if it was not."""
        return None

    def has_kernels(self, arch: str, torch_archs: Sequence[str]) -> bool:
        """Whether a torch that was built for `torch_archs` runs on this architecture."""
        return True

    def lack_of_driver(self, source: Source, versions: Mapping[str, str | None]) -> tuple[str, str] | None:
        """Return what the installed driver lacks for this torch, and the remedy, if it lacks anything."""
        return None

    def offered(self, system_root: Path) -> list[str]:
        """The ids of the devices that this machine or container has, where they need not be 0 to n-1."""
        return []

    def world_sizes(self, arch: str | None) -> tuple[int, ...] | None:
        """The only numbers of ranks that can run on one machine. None if any can."""
        return None

    def arch_mistake(self, pattern: str, is_specifier: bool) -> str | None:
        """Why this argument of `requires_arch` could never match."""
        return None

    def arch_misspelling(self, pattern: str) -> str | None:
        """Why a pattern that could match is surely not what was meant. Stored known failures may hold such a one."""
        return None

    def count_visible(self, masks: Mapping[str, str], uuids: Sequence[str | None]) -> int | None:
        """How many of these cards the masks leave. None unless the runtime's own rules are known."""
        return None

    def name_in_masks(self, inventory: Inventory, device: Device) -> str | None:
        """What selects it whatever the order of the cards, if anything does."""
        return None

    def uncounted(
        self, devices: Sequence[Device], cards: Mapping[int, Card], masks: Mapping[str, str], given: int
    ) -> list[Device]:
        """Faulty devices that torch should have counted beside `devices`. `given` cards have a node under /dev."""
        problem = "it is on the PCI bus and has a node under /dev, but torch does not count it"
        return [] if masks else [Device(index=index, problem=problem) for index in range(len(devices), given)]

    def manager_failure(self, source: Source) -> str | None:
        """How its management library has failed, where that is a sign of its hardware."""
        return None

    def why_none_starts(self, cards: Sequence[Card], source: Source) -> str | None:
        """To follow "the cards are present, but", where torch counts none of those that this process was given."""
        return None

    def hint_if_absent(self, also_allowed: Callable[[str], bool], present: Sequence[str]) -> str:
        """To follow the reason of a skip."""
        return ""


def vendor_of(backend: str) -> Vendor:
    """A simulated backend has none of its namesake's quirks."""
    return _load(backend) if spec_of(backend) is BACKENDS.get(backend) else Vendor()


@functools.cache
def _load(backend: str) -> Vendor:
    importlib.import_module(f"{__package__}.habits")
    return next((kind for kind in Vendor.__subclasses__() if kind.backend == backend), Vendor)()
