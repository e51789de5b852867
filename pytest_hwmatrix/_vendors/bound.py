"""Gaudi, Neuron and TPU, where a variable gives a process its device, since `set_device` can't."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_hwmatrix._model.inventory import Card, Inventory
from pytest_hwmatrix._model.masks import MANY, masks_in_force
from pytest_hwmatrix._vendors.base import WIDE, Machine, MaskedDevice, Vendor

# By generation, the numbers of ranks that torch-tpu has a topology for.
_WORLD_SIZES = {("v4", "v5p"): (1, 2, 4, 8), ("v5e", "v6e"): (1, 4, 8), ("v7",): (2, 4, 8)}


class Bound(Vendor):
    """A backend on which a variable gives a rank its device."""

    binding_variable = ""

    def named_by_mask(self, value: str, offered: Sequence[MaskedDevice]) -> Iterator[MaskedDevice]:
        # Its masks have the host's ids, which go beyond the number of this process's cards.
        return super().named_by_mask(value, range(MANY))

    def count_named(self, mask: str) -> int | None:
        return None

    def can_mask_ranks(self) -> bool:
        return False

    def is_fork_safe(self) -> bool:
        return False

    def mask_names(self, masks: Mapping[str, str], count: int, system_root: Path) -> tuple[str, ...]:
        return tuple(map(str, self.left_by_masks(masks, count)[:count]))

    def binding(self, inventory: Inventory, index: int, *, is_rank: bool) -> dict[str, str]:
        backend = inventory.backend(self.backend)
        names = {device.index: device.mask_name or str(device.index) for device in (*backend.devices, *backend.faulty)}
        all_names = [name for _, name in sorted(names.items())]
        return self._binding_to(names[index], all_names)

    def _binding_to(self, name: str, all_names: Sequence[str]) -> dict[str, str]:
        """Return the variables that give a process the device of this name, out of `all_names`."""
        return {self.binding_variable: name}


class OneDevicePerProcess(Bound):
    """A backend on which a process can only ever use the one device that it was started for."""

    def count_usable(self, count: int, mask_names: Sequence[str]) -> int:
        return len(mask_names)  # the runtime also counts the devices that its masks hide

    def share_among_probes(self, indices: Sequence[int]) -> list[list[int]]:
        return [[index] for index in indices]

    def binding_by_name(self, index: int, mask_names: Sequence[str]) -> dict[str, str]:
        return self._binding_to(mask_names[index], mask_names)

    def usable_together(self, indices: Sequence[int]) -> list[int]:
        return list(indices[:1])

    def usable_without_binding(self, indices: Sequence[int]) -> list[int]:
        return []

    def own_index(self, index: int) -> int:
        return 0

    def index_arguments(self, index: int) -> tuple[int, ...]:
        return ()


class Gaudi(OneDevicePerProcess):
    """Intel's Gaudi cards, as habana-torch-plugin shows them."""

    backend = "hpu"
    binding_variable = "HLS_MODULE_ID"
    machines = {"gaudi2x8": Machine("8 Intel Gaudi 2", 8, "GAUDI2", 94.6, "GAUDI2", lacks=(*WIDE, "int64"))}
    fault_advice = (
        "See with `hl-smi` whether another process holds the card. In a container with fewer than 8 cards, set "
        "HABANA_VISIBLE_MODULES to the ids that `hl-smi -Q module_id -f csv` prints."
    )

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        # Its properties are one string of key=value pairs, in which `device_type` is an enum's number.
        def memory() -> int:
            properties = str(torch.hpu.get_device_properties(index))
            size = re.findall(r"dramSize\s*=\s*(\w+)", properties)[0]
            return int(size, 0)

        return {"memory_bytes": memory, "arch": lambda: str(torch.hpu.get_device_name(index))}

    def takes_extension_slot(self) -> bool:
        return False  # torch has a device type of its own for it

    def mask_names(self, masks: Mapping[str, str], count: int, system_root: Path) -> tuple[str, ...]:
        if not masks_in_force(self.backend, masks):
            modules = _gaudi_modules(system_root)[:count]
            if modules:
                return tuple(modules)
        return super().mask_names(masks, count, system_root)

    def _binding_to(self, name: str, all_names: Sequence[str]) -> dict[str, str]:
        # Unless every module is listed too, `set_device` rejects all indices but 0.
        return {self.binding_variable: name, "HABANA_VISIBLE_MODULES": ",".join(all_names)}


def _gaudi_modules(system_root: Path) -> list[str]:
    """List the module ids of this machine's or container's cards. sysfs shows all of the host's, and /dev only ours."""
    nodes = (system_root / "dev/accel").glob("accel[0-9]*")
    try:
        files = [system_root / "sys/class/accel" / node.name / "device/module_id" for node in nodes]
        modules = [int(file.read_bytes()) for file in files if file.exists()]
    except (OSError, ValueError):  # a card that is being reset does not answer
        return []
    return [str(module) for module in sorted(modules)]


class Google(OneDevicePerProcess):
    """Google's TPUs, as torch-tpu shows them. A process that starts one keeps all others on the host from starting."""

    backend = "tpu"
    binding_variable = "TPU_VISIBLE_DEVICES"
    fault_advice = "Stop any other process that uses the TPU, and read the logs under /tmp/tpu_logs."

    def is_passed_through(self, card: Card) -> bool:
        return False  # its own runtime reaches a TPU through VFIO

    def count_cards_by_nodes(self, nodes: int) -> int | None:
        return None

    def nodes_are_its_own(self) -> bool:
        return False  # any device that is bound to VFIO has one

    def share_among_probes(self, indices: Sequence[int]) -> list[list[int]]:
        return [list(indices)]

    def seconds_for_next_probe(self, left: float, timeout: float) -> float:
        return timeout  # it has had to wait for its turn

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        def generation() -> str:
            name = torch.tpu.get_device_properties(index).name
            return str(re.findall(r"^TPU\s*(.*)", name)[0].strip())

        return {"arch": generation}

    def devices_to_lease(self, indices: Collection[int], every_index: Sequence[int]) -> Collection[int]:
        return every_index

    def api_name(self) -> str:
        return "accelerator"  # `torch.tpu` rejects callers from outside torch

    def world_sizes(self, arch: str | None) -> tuple[int, ...] | None:
        for generations, sizes in _WORLD_SIZES.items():
            if arch is not None and arch.startswith(generations):
                return sizes
        return None

    def launch_variables(self, ask_package: Callable[[], dict[str, str]]) -> dict[str, str]:
        return ask_package()

    def set_launch_variables(self, api: Any, world_size: int) -> None:
        api.distributed.set_tpu_launch_env(nproc_per_node=world_size)


class Neuron(Bound):
    """AWS's Trainium, as torch-neuronx shows it. Its devices are the cores of its chips."""

    backend = "neuron"
    binding_variable = "NEURON_RT_VISIBLE_CORES"

    def devices_on(self, cards: int) -> int | None:
        return None

    def apply_mask(self, variable: str, value: str, offered: Sequence[MaskedDevice]) -> Sequence[MaskedDevice]:
        if variable == "NEURON_RT_NUM_CORES":  # it gives a number of cores, and 0 means all
            return offered
        return super().apply_mask(variable, value, offered)

    def why_nothing_registered(self) -> str | None:
        return "the installed torch-neuronx provides no torch.neuron"  # its releases for XLA have none

    def binding(self, inventory: Inventory, index: int, *, is_rank: bool) -> dict[str, str]:
        return super().binding(inventory, index, is_rank=True) if is_rank else {}

    def devices_taken(self, indices: Sequence[int], every_index: Sequence[int]) -> list[int]:
        return list(every_index)  # the runtime takes every core that it can see

    def before_group(self, set_device: Callable[[], None]) -> None:
        """Do nothing. The group picks the device, and fails to start if anything else has picked one."""

    def index_in_group(self, index: int, current_index: Callable[[], int]) -> int:
        return current_index()  # its releases differ in how they number it

    def renumbers_ranks_device(self) -> bool:
        return True
