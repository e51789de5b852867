"""Raw readings, before any judgement."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_hwmatrix._model.backends import spec_of
from pytest_hwmatrix._model.inventory import Card, Device, Source
from pytest_hwmatrix._vendors.lookup import vendor_of


@dataclass(frozen=True, kw_only=True)
class Port:
    """An NVLink port that is up."""

    #: "gpu", "switch" or "cpu".
    remote_kind: str | None = None
    remote_address: str | None = None


@dataclass(frozen=True, kw_only=True)
class ManagedCard:
    """A card as a management library lists it."""

    card: Card
    #: None if they could not be read.
    ports: tuple[Port, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Pair:
    """What a management library said about the link between two of its cards."""

    cards: tuple[int, int]
    #: NVML's peer status for NVLink, where 0 is success.
    nvlink_status: int | None = None
    path: str | None = None
    #: The `Link.kind`, from a library that names it outright.
    kind: str | None = None


@dataclass(frozen=True, kw_only=True)
class ManagementReading:
    """What a management library said."""

    source: Source
    driver: str | None = None
    driver_cuda: str | None = None
    cards: tuple[ManagedCard, ...] = ()
    pairs: tuple[Pair, ...] = ()


@dataclass
class BackendReading:
    """What torch said about one backend. It is filled in as the child's messages arrive."""

    loader: str | None = None
    #: None if counting never finished.
    count: int | None = None
    #: Whether torch has a module for the device, such as `torch.npu`.
    registered: bool = True
    #: What the runtime raised in place of a count.
    error: str | None = None
    import_error: str | None = None
    #: A crash or a hang that was not one device's.
    failure: str | None = None
    collective: str | None = None
    #: What selects each device, where a variable gives a process its device.
    mask_names: tuple[str, ...] = ()
    devices: dict[int, Device] = field(default_factory=dict)
    peers: tuple[tuple[int, int], ...] | None = None


@dataclass
class Readings:
    """All that a probe has read from the kernel, the management libraries and torch."""

    platform: str = "linux"
    masks: Mapping[str, str] = field(default_factory=dict)
    pci_cards: tuple[Card, ...] = ()
    has_pci_bus: bool = True
    #: The addresses of the cards that are part of a processor.
    own_graphics: frozenset[str] = frozenset()
    #: By backend: how many of its nodes under /dev are this process's.
    nodes: Mapping[str, int] = field(default_factory=dict)
    #: The backends whose nodes are all kept from this process by device rules, as a scheduler sets them.
    withheld: frozenset[str] = frozenset()
    #: The backends whose nodes this user may not open, by their files' modes.
    forbidden: frozenset[str] = frozenset()
    in_container: bool = False
    #: "devtmpfs" if /dev is the kernel's own, and "tmpfs" if it was built for this process.
    dev_filesystem: str | None = None
    on_wsl: bool = False
    management: dict[str, ManagementReading] = field(default_factory=dict)
    torch_installed: bool = True
    #: Why even a bare `import torch` did not work.
    torch_failure: str | None = None
    #: The accelerator backend that is compiled into this torch.
    built_in: str | None = None
    versions: Mapping[str, str | None] = field(default_factory=dict)
    torch_archs: tuple[str, ...] = ()
    host_collectives: tuple[str, ...] = ()
    backends: dict[str, BackendReading] = field(default_factory=dict)
    import_breakers: dict[str, str] = field(default_factory=dict)

    def build_name(self) -> str | None:
        """Name this torch's build, such as "CUDA". None without a working torch."""
        if not self.versions:
            return None
        return spec_of(self.built_in or "cpu").build or "CPU"

    def count_given(self, backend: str) -> int:
        """Count the backend's devices on which the bus and /dev agree. A node may outlive its card."""
        vendor = vendor_of(backend)
        count_by_nodes = vendor.count_cards_by_nodes(self.nodes.get(backend, 0)) or 0
        on_bus = [card for card in self.pci_cards if card.vendor == spec_of(backend).vendor]
        count_by_bus = sum(not vendor.is_passed_through(card) for card in on_bus)
        return vendor.devices_on(min(count_by_nodes, count_by_bus)) or 0

    def all_versions(self) -> dict[str, str | None]:
        """Return torch's versions and the driver's, under the keys of `Inventory.versions`."""
        nvml = self.management.get("nvml")
        # A build of torch without a management library of its own may still run beside NVIDIA's driver.
        manager_name = spec_of(self.built_in or "cpu").manager or "nvml"
        manager = self.management.get(manager_name)
        return {
            **dict.fromkeys(("torch", "cuda", "hip", "nccl")),
            **self.versions,
            "driver": manager.driver if manager else None,
            "driver_cuda": nvml.driver_cuda if nvml else None,
        }
