"""Which cases a test gets, and which backend a test gets when it runs once."""

import dataclasses
from typing import NamedTuple

from pytest_hwmatrix._model.backends import NO_BACKEND, spec_of
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.needs import Needs, WorldSize, describe_devices
from pytest_hwmatrix._model.words import listed
from pytest_hwmatrix._process.torchrun import Torchrun
from pytest_hwmatrix._select.markers import Marked
from pytest_hwmatrix._select.verdict import Verdict, judge


class Cell(NamedTuple):
    """One case of a test in the matrix."""

    backend: str | None
    #: Set under `--hw-each-device`.
    device: int | None = None
    world_size: WorldSize | None = None
    dtype: str | None = None


def needs_of(marked: Marked, cell: Cell | None) -> Needs:
    """A test that runs once, or whose marker a hook added after its cells were made, has a single world size."""
    dtypes = marked.needs.dtypes + (((cell.dtype, False),) if cell and cell.dtype else ())
    world_size = cell.world_size if cell and cell.world_size else next(iter(marked.world_sizes), None)
    return dataclasses.replace(marked.needs, world_size=world_size, dtypes=dtypes)


def place_label(cell: Cell) -> str:
    """The part of the id that names the hardware."""
    return (cell.backend or NO_BACKEND) + ("" if cell.device is None else f":{cell.device}")


def cell_id(marked: Marked, cell: Cell) -> str:
    ranks = f"ws{cell.world_size}" if marked.world_sizes_listed or cell.world_size == "all" else None
    return "-".join(filter(None, (place_label(cell), ranks, cell.dtype)))


def _preference(verdict: Verdict) -> float:
    """Lowest first. The CPU comes after the next worse accelerator: better an error about that than a pass here."""
    position = (None, "broken", "insufficient", "absent", "excluded").index(verdict.category)
    return position + 1.5 if verdict.backend == "cpu" else position


class Matrix(NamedTuple):
    inventory: Inventory
    #: `--hw-backends`; empty for whatever the machine has.
    listed: tuple[str, ...] = ()
    each_device: bool = False

    def cells(self, marked: Marked) -> list[Cell]:
        names = list(filter(marked.needs.allows, marked.needs.backends or self.listed or self.inventory.present()))
        backends: list[str | None] = [*names] or [None]
        return [
            Cell(backend, device, world_size, dtype)
            for backend in backends
            for device in self._devices(marked, backend)
            for world_size in marked.world_sizes or (None,)
            for dtype in marked.dtypes or (None,)
        ]

    def judge(self, needs: Needs, cell: Cell | None, slot: int = 0) -> Verdict:
        """`cell` is None for a test that runs once."""
        return self._judge_once(needs, slot) if cell is None else self._judge_cell(needs, cell, slot)

    def judge_under_torchrun(self, needs: Needs, cell: Cell | None, job: Torchrun) -> Verdict:
        """The ranks exist already, and this machine needs a device for each of its own."""
        if needs.world_size is None:
            return self.judge(needs, cell, job.local_rank)
        verdict = self.judge(dataclasses.replace(needs, world_size=job.local_world_size), cell)
        if verdict.category in (None, "insufficient") and needs.world_size not in ("all", job.world_size):
            reason = f"needs a world size of {needs.world_size}; torchrun has started {job.world_size}"
            return Verdict(verdict.backend, (), "insufficient", reason)
        return verdict

    def _judge_cell(self, needs: Needs, cell: Cell, slot: int = 0) -> Verdict:
        if cell.backend is None:
            return self._no_backend(needs)
        if self.listed and cell.backend not in self.listed:
            return Verdict(cell.backend, (), "excluded", self._left_out(describe_devices(needs, cell.backend)))
        only = None if needs.multi_device else cell.device  # a pytest.param may ask for more than the test
        return judge(needs, cell.backend, self.inventory, slot=slot, only=only)

    def _judge_once(self, needs: Needs, slot: int = 0) -> Verdict:
        backend = self._backend_for(dataclasses.replace(needs, skips=()))
        verdict = self._judge_cell(needs, Cell(backend), slot)
        others = [name for name in needs.backends or () if name != backend and needs.allows(name)]
        if verdict.category == "absent" and backend is not None and others:
            reasons = dict.fromkeys(str(self.inventory.backend(name).reason) for name in (backend, *others))
            return verdict._replace(reason=f"needs {describe_devices(needs)}; {'; '.join(reasons)}")
        return verdict

    def _backend_for(self, needs: Needs) -> str | None:
        present = [name for name in self.inventory.present() if not self.listed or name in self.listed]
        named = list(filter(needs.allows, needs.backends or present))
        accelerators = [name for name in named if name != "cpu"]
        cpu_may_run = "cpu" in named if needs.backends else needs.allows("cpu") and not accelerators
        verdicts = [
            self._judge_cell(needs, Cell(name)) for name in ([*accelerators, "cpu"] if cpu_may_run else accelerators)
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
