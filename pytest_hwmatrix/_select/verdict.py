"""Which cases a test gets, whether each runs, and on which devices. Pure functions of needs and an inventory."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from pytest_hwmatrix._model.backends import NO_BACKEND, NVIDIA, is_nccl, spec_of
from pytest_hwmatrix._model.inventory import Backend, Device, Inventory, describe_fault, is_older
from pytest_hwmatrix._model.needs import (
    EMULATED,
    NATIVE,
    SUPPORTED,
    UNSUPPORTED,
    Needs,
    WorldSize,
    describe_devices,
    describe_dtype,
)
from pytest_hwmatrix._model.words import count_of, format_size, listed
from pytest_hwmatrix._process.environment import Torchrun
from pytest_hwmatrix._select.markers import Marked
from pytest_hwmatrix._select.patterns import matches, release_of
from pytest_hwmatrix._select.repaired import lack_even_if_repaired
from pytest_hwmatrix._select.wiring import Wiring, linked_group
from pytest_hwmatrix._vendors.lookup import vendor_of

CPU_RANKS_FOR_ALL = 2


class Verdict(NamedTuple):
    backend: str | None
    #: Empty when the test can't run. A distributed test has an entry for each rank.
    devices: tuple[int, ...] = ()
    #: Why not. Broken hardware is an error unless the user asks for a skip.
    category: Literal["absent", "insufficient", "excluded", "broken"] | None = None
    reason: str | None = None

    def is_error(self, on_broken: str) -> bool:
        return self.category == "broken" and on_broken == "error"

    @property
    def shares_devices(self) -> bool:
        return self.backend != "cpu" and len(set(self.devices)) < len(self.devices)


class _Unmet(Exception):
    """Its text is the reason: "needs X; what was found"."""


class _Condition(NamedTuple):
    wanted: str
    #: What a device has in place of that, or None if it has it.
    shortfall: Callable[[Device], str | None]


def judge(
    needs: Needs,
    name: str,
    inventory: Inventory,
    *,
    slot: int = 0,
    only: int | None = None,
    ranks_per_device: int | None = None,
) -> Verdict:
    """`slot` spreads parallel workers over the devices. `only` limits the choice to one device.

    `ranks_per_device` is None where the user could not raise it.
    """
    backend = inventory.backend(name)
    wanted = describe_devices(needs, name)
    if not needs.allows(name):
        return Verdict(name, (), "excluded", f"needs {describe_devices(needs)}; this case is for {name}")
    if (reason := needs.skip_reason(name)) is not None:
        return Verdict(name, (), "excluded", f"needs a backend other than {name}; {reason}")
    if backend.status == "absent":
        present = inventory.present()
        hint = "" if needs.nvlink or present == ["cpu"] else vendor_of(name).hint_if_absent(needs.allows, present)
        return Verdict(name, (), "absent", f"needs {wanted}; {backend.reason}{hint}")
    if backend.status == "broken":
        if lack := lack_even_if_repaired(needs, name, inventory, only, ranks_per_device or 1):
            return Verdict(name, (), "insufficient", lack)
        return Verdict(name, (), "broken", f"needs {wanted}; {name} is {backend.trouble}: {backend.reason}")
    if only is not None and all(device.index != only for device in (*backend.devices, *backend.faulty)):
        found = count_of(len(backend.devices), f"{name} device")
        return Verdict(name, (), "insufficient", f"needs {backend.device_string}:{only}; found {found}")
    usable = [device for device in backend.devices if only in (None, device.index)]
    # First without sharing, which must not hide a faulty card.
    for sharing in dict.fromkeys((None, ranks_per_device)):
        try:
            chosen = _place(needs, name, inventory, usable, Wiring(inventory, name), slot, sharing)
            return Verdict(name, tuple(device.index for device in chosen))
        except _Unmet as unmet:
            if fault := _fault_in_the_way(needs, name, inventory, only, sharing):
                return Verdict(name, (), "broken", f"needs {wanted}; {fault}")
            reason = str(unmet)
    return Verdict(name, (), "insufficient", reason)


def _place(
    needs: Needs,
    name: str,
    inventory: Inventory,
    usable: Sequence[Device],
    wiring: Wiring,
    slot: int,
    ranks_per_device: int | None,
) -> list[Device]:
    _check_installation(needs, name, inventory)
    try:
        return _choose(needs, name, usable, wiring, slot)
    except _Unmet as lack:
        if ranks_per_device is None or not (ranks := _sharing_devices(needs, name, usable, wiring, slot)):
            raise
        if obstacle := _why_not_shared(needs, name, inventory, ranks, wiring):
            raise _Unmet(f"{lack}, and ranks can't share one: {obstacle}" if ranks_per_device > 1 else lack) from None
        if (load := max(map(ranks.count, ranks))) > ranks_per_device:
            raise _Unmet(f"{lack} (--hw-ranks-per-device={load} lets ranks share)") from None
        return ranks


def _sharing_devices(needs: Needs, name: str, usable: Sequence[Device], wiring: Wiring, slot: int) -> list[Device]:
    """Each rank's, on as many devices as fit. Empty if the test lacks something else than their number."""
    size, fewest = needs.world_size, dataclasses.replace(needs, world_size=None).device_count
    if not isinstance(size, int) or name == "cpu":
        return []
    for count in range(min(size - 1, len(usable)), fewest - 1, -1):
        memory = needs.memory_bytes * math.ceil(size / count)
        with contextlib.suppress(_Unmet):
            chosen = _choose(
                dataclasses.replace(needs, world_size=count, memory_bytes=memory), name, usable, wiring, slot
            )
            return [chosen[rank * count // size] for rank in range(size)]
    return []


def _why_not_shared(needs: Needs, name: str, inventory: Inventory, devices: list[Device], wiring: Wiring) -> str | None:
    library = needs.collective or inventory.backend(name).collective
    if spec_of(name).exclusive:
        return f"a device of {name} belongs to one process"
    if inventory.is_exclusive(name):
        return "the card is in exclusive compute mode"
    if library == "gloo":
        return None
    if name != NVIDIA or not is_nccl(library):
        return f'that takes NCCL on {NVIDIA}, or collective="gloo"'
    if any(map(wiring.is_slice, devices)):
        return "NCCL needs a whole GPU, and this is a MIG slice"
    # Processes take turns on the card while NCCL's kernels spin.
    if old := next((each.arch for each in devices if each.arch and not matches(each.arch, ">=6.0")), None):
        return f"that takes the compute preemption of capability 6.0, and the card has {old}"
    return None


def _check_installation(needs: Needs, name: str, inventory: Inventory) -> None:
    backend = inventory.backend(name)
    for component, specifier in needs.versions:
        found = inventory.versions.get(component)
        if found is None or release_of(found) is None:
            build = f" (this torch is a {inventory.torch_build} build)" if inventory.torch_build else ""
            raise _Unmet(f"needs {component}{specifier}; the {component} version is unknown{build}")
        if not matches(found, specifier):
            raise _Unmet(f"needs {component}{specifier}; found {component} {found}")
    if needs.max_gpus is not None and name != "cpu" and len(backend.devices) > needs.max_gpus:
        raise _Unmet(f"needs at most {count_of(needs.max_gpus, f'{name} device')}; found {len(backend.devices)}")
    if needs.collective not in (None, backend.collective):
        _check_other_library(str(needs.collective), name, inventory)
    elif needs.world_size is not None and backend.collective is None:
        raise _Unmet(f"needs a collective library; {why_no_collective(name, inventory)}")


def _check_other_library(library: str, name: str, inventory: Inventory) -> None:
    if library in (inventory.backend("cpu").collective, *inventory.host_collectives):
        return
    has_nccl_by_other_names = not is_older(inventory.versions.get("torch") or "", "2.14")
    if is_nccl(library) and inventory.backend(name).collective == "nccl" and has_nccl_by_other_names:
        return
    is_anothers = any(other.collective == library for other in inventory.backends.values())
    found = f"it does not work on {name}" if is_anothers else "this installation of torch lacks it"
    raise _Unmet(f"needs the collective library {library}; {found}")


def why_no_collective(name: str, inventory: Inventory) -> str:
    if inventory.versions.get("torch") is None and inventory.evidence == "real":
        return "torch is not installed, so install it first"
    library = spec_of(name).collective
    return f"this installation of torch has no {library}" if library else f"{name} has none"


def _choose(needs: Needs, name: str, usable: Sequence[Device], wiring: Wiring, slot: int) -> list[Device]:
    everything = CPU_RANKS_FOR_ALL if name == "cpu" else len(usable)
    size = max(needs.device_count, everything if needs.world_size == "all" else 1)
    distinct = 1 if name == "cpu" else size
    wanted = describe_devices(dataclasses.replace(needs, min_gpus=size) if size > 1 else needs, name)
    if len(usable) < distinct:
        raise _Unmet(f"needs {wanted}; found {len(usable)}")
    _check_topology(size if needs.world_size == "all" else needs.world_size, name, usable[0])
    # A worker starts from its own device. Teams of ranks start from their own block of devices.
    start = slot * (1 if needs.world_size is None else distinct) % len(usable)
    fitting = [*usable[start:], *usable[:start]]
    for condition in _conditions(needs, name, distinct, wiring):
        shortfalls = [condition.shortfall(device) for device in fitting]
        fitting = [device for device, shortfall in zip(fitting, shortfalls, strict=True) if shortfall is None]
        if len(fitting) < distinct:
            where = f" on each of {size} devices" if distinct > 1 else ""
            others = f" on all but {len(fitting)}" if fitting else ""
            found = listed(sorted(set(filter(None, shortfalls))))
            raise _Unmet(f"needs {condition.wanted}{where}; {found}{others}")
    if name == "cpu":
        return fitting * size
    if not needs.nvlink and not needs.p2p:
        group: list[Device] | None = fitting[:size]
    else:
        group = linked_group(fitting, size, wiring.test_for(needs))
    if group is None:
        raise _Unmet(f"needs {wanted}; {wiring.describe(needs, fitting)}")
    return group if needs.world_size is None else sorted(group, key=lambda device: device.index)


def _check_topology(world_size: int | None, name: str, device: Device) -> None:
    sizes = vendor_of(name).world_sizes(device.arch)
    if world_size is not None and sizes is not None and world_size not in sizes:
        found = f"{device.arch} has topologies only for {listed(map(str, sizes))}"
        raise _Unmet(f"needs {count_of(world_size, 'rank')} on {name}; {found}")


def _conditions(needs: Needs, name: str, count: int, wiring: Wiring) -> Iterator[_Condition]:
    if needs.memory_bytes:
        yield _Condition(
            f"{format_size(needs.memory_bytes)} of device memory",
            lambda device: _memory_shortfall(device, needs.memory_bytes),
        )
    for backend, pattern in needs.arch:
        if backend == name:
            yield _arch_condition(name, pattern)
    for dtype, native in needs.dtypes:
        yield _dtype_condition(name, dtype, native)
    if needs.world_size is not None and count > 1:
        yield _Condition("a whole GPU", lambda device: "found MIG slices" if wiring.is_slice(device) else None)


def _memory_shortfall(device: Device, wanted: int) -> str | None:
    if device.memory_bytes is None:
        return "the amount of memory is unknown"
    return None if device.memory_bytes >= wanted else f"found {format_size(device.memory_bytes)}"


def _arch_condition(name: str, pattern: str) -> _Condition:
    def shortfall(device: Device) -> str | None:
        if device.arch is None:
            return "the architecture is unknown"
        return None if matches(device.arch, pattern) else f"found {device.arch}"

    return _Condition(f"{name} architecture {pattern}", shortfall)


def _dtype_condition(name: str, dtype: str, native: bool) -> _Condition:
    findings = {
        NATIVE: None,
        EMULATED: f"{name} only emulates it" if native else None,
        SUPPORTED: f"whether {name} has it in hardware is unknown" if native else None,
        UNSUPPORTED: f"{name} does not compute in it",
    }
    return _Condition(
        describe_dtype(dtype, native),
        lambda device: findings.get(device.dtypes.get(dtype, ""), f"whether {name} computes in it is unknown"),
    )


def _fault_in_the_way(
    needs: Needs, name: str, inventory: Inventory, only: int | None, sharing: int | None
) -> str | None:
    """The fault without which the test would have run, if there is one."""
    backend = inventory.backend(name)
    wiring = Wiring(inventory, name, as_if_repaired=True)
    repaired = [*backend.devices, *(_as_if_repaired(device, backend) for device in backend.faulty)]
    try:
        usable = [device for device in repaired if only in (None, device.index)]
        chosen = _place(needs, name, inventory, usable, wiring, 0, sharing)
    except _Unmet:
        return None
    for device in chosen:
        if device.problem:
            return describe_fault(inventory, name, device)
    return wiring.fault_among(list({device.index: device for device in chosen}.values()))


def _as_if_repaired(device: Device, backend: Backend) -> Device:
    """What a faulty device could not tell is taken from a healthy one beside it."""
    sibling = next((good for good in backend.devices if good.name == device.name), backend.devices[0])
    return dataclasses.replace(
        device,
        memory_bytes=device.memory_bytes or sibling.memory_bytes,
        arch=device.arch or sibling.arch,
        dtypes=device.dtypes or sibling.dtypes,
    )


class Variant(NamedTuple):
    """One case of a test in the matrix."""

    backend: str | None
    #: Set under `--hw-each-device`.
    device: int | None = None
    world_size: WorldSize | None = None
    dtype: str | None = None


def needs_of(marked: Marked, variant: Variant | None) -> Needs:
    """A test that runs once, or whose marker a hook added after its variants were made, has a single world size."""
    dtypes = marked.needs.dtypes + (((variant.dtype, False),) if variant and variant.dtype else ())
    world_size = variant.world_size if variant and variant.world_size else next(iter(marked.world_sizes), None)
    return dataclasses.replace(marked.needs, world_size=world_size, dtypes=dtypes)


def place_label(variant: Variant) -> str:
    """The part of the id that names the hardware."""
    return (variant.backend or NO_BACKEND) + ("" if variant.device is None else f":{variant.device}")


def variant_id(marked: Marked, variant: Variant) -> str:
    ranks = f"ws{variant.world_size}" if marked.world_sizes_listed or variant.world_size == "all" else None
    return "-".join(filter(None, (place_label(variant), ranks, variant.dtype)))


def _preference(verdict: Verdict) -> float:
    """Lowest first. The CPU comes after the next worse accelerator: better an error about that than a pass here."""
    position = (None, "broken", "insufficient", "absent", "excluded").index(verdict.category)
    return position + 1.5 if verdict.backend == "cpu" else position


class Matrix(NamedTuple):
    inventory: Inventory
    #: `--hw-backends`; empty for whatever the machine has.
    listed: tuple[str, ...] = ()
    each_device: bool = False
    ranks_per_device: int | None = None
    #: `--hw-on-broken=skip`. A test that runs once then prefers the CPU to a broken accelerator.
    skips_broken: bool = False

    def variants(self, marked: Marked) -> list[Variant]:
        names = list(filter(marked.needs.allows, marked.needs.backends or self.listed or self.inventory.present()))
        backends: list[str | None] = [*names] or [None]
        return [
            Variant(backend, device, world_size, dtype)
            for backend in backends
            for device in self._devices(marked, backend)
            for world_size in marked.world_sizes or (None,)
            for dtype in marked.dtypes or (None,)
        ]

    def judge(self, needs: Needs, variant: Variant | None, slot: int = 0) -> Verdict:
        """`variant` is None for a test that runs once."""
        verdict = self._judge_once(needs, slot) if variant is None else self._judge_variant(needs, variant, slot)
        has_its_hardware = verdict.devices or verdict.category == "broken"
        if needs.packages and has_its_hardware and self.inventory.evidence != "planned":
            from pytest_hwmatrix._select.packages import lack_of

            for package in needs.packages:
                if (lack := lack_of(package)) is not None:
                    return Verdict(verdict.backend, (), lack.category, f"needs {package}; {lack.found}")
        return verdict

    def judge_under_torchrun(self, needs: Needs, variant: Variant | None, job: Torchrun) -> Verdict:
        """The ranks exist already, and this machine needs a device for each of its own."""
        if needs.world_size is None:
            return self.judge(needs, variant, job.local_rank)
        verdict = self.judge(dataclasses.replace(needs, world_size=job.local_world_size), variant)
        if verdict.category in (None, "insufficient") and needs.world_size not in ("all", job.world_size):
            reason = f"needs a world size of {needs.world_size}; torchrun has started {job.world_size}"
            return Verdict(verdict.backend, (), "insufficient", reason)
        return verdict

    def _judge_variant(self, needs: Needs, variant: Variant, slot: int = 0) -> Verdict:
        if variant.backend is None:
            return self._no_backend(needs)
        if self.listed and variant.backend not in self.listed:
            return Verdict(variant.backend, (), "excluded", self._left_out(describe_devices(needs, variant.backend)))
        only = None if needs.multi_device else variant.device  # a pytest.param may ask for more than the test
        return judge(
            needs, variant.backend, self.inventory, slot=slot, only=only, ranks_per_device=self.ranks_per_device
        )

    def _judge_once(self, needs: Needs, slot: int = 0) -> Verdict:
        backend = self._backend_for(dataclasses.replace(needs, skips=()))
        verdict = self._judge_variant(needs, Variant(backend), slot)
        others = [name for name in needs.backends or () if name != backend and needs.allows(name)]
        if verdict.category == "absent" and backend is not None and others:
            reasons = dict.fromkeys(str(self.inventory.backend(name).reason) for name in (backend, *others))
            return verdict._replace(reason=f"needs {describe_devices(needs)}; {'; '.join(reasons)}")
        return verdict

    def _backend_for(self, needs: Needs) -> str | None:
        present = [name for name in self.inventory.present() if not self.listed or name in self.listed]
        named = list(filter(needs.allows, needs.backends or present))
        accelerators = [name for name in named if name != "cpu"]
        if self.skips_broken and "cpu" in named:
            accelerators = [name for name in accelerators if self.inventory.backend(name).status != "broken"]
        cpu_may_run = "cpu" in named if needs.backends else needs.allows("cpu") and not accelerators
        verdicts = [
            self._judge_variant(needs, Variant(name))
            for name in ([*accelerators, "cpu"] if cpu_may_run else accelerators)
        ]
        best = min(verdicts, key=_preference, default=None)
        return best and best.backend

    def _devices(self, marked: Marked, name: str | None) -> list[int | None]:
        single = not marked.needs.multi_device and not marked.world_sizes
        if name is None or not (self.each_device and single and spec_of(name).indexed):
            return [None]
        backend = self.inventory.backend(name)
        return [*sorted(device.index for device in (*backend.devices, *backend.faulty))] or [None]

    def _no_backend(self, needs: Needs) -> Verdict:
        wanted = describe_devices(needs)
        present = [name for name in self.inventory.present() if name != "cpu"]
        if self.listed and any(map(needs.allows, present)):
            return Verdict(None, (), "excluded", self._left_out(wanted))
        # A card that torch can't use is the likeliest surprise, so its reason comes before "none".
        unusable = [
            str(backend.reason)
            for name, backend in self.inventory.backends.items()
            if backend.status == "absent" and needs.allows(name) and self.inventory.cards_of(name)
        ]
        found = f"found only {listed(present)}" if present else "no accelerator was found"
        return Verdict(None, (), "absent", f"needs {wanted}; {'; '.join(unusable) or found}")

    def _left_out(self, wanted: str) -> str:
        return f"needs {wanted}; --hw-backends allows only {listed(self.listed)}"
