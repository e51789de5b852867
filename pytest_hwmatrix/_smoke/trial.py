"""One start of the smoke test's ranks, under the parent's deadline."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pytest_hwmatrix._model.codec import Json, decode
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._probe.launch_variables import LaunchError, launch_variables
from pytest_hwmatrix._process.blame import is_waiting_for_peers
from pytest_hwmatrix._process.child import Child, dump_stacks, stop_all, wait_for_any
from pytest_hwmatrix._process.environment import binding, quiet_environment, rank_variables, spare_port
from pytest_hwmatrix._process.scratch import Scratch
from pytest_hwmatrix._process.torchrun import Torchrun
from pytest_hwmatrix._smoke.results import SmokeRank
from pytest_hwmatrix._vendors.base import vendor_of

# After one rank's failure, how long the others get to report their own.
_GRACE = 1.5
_POLL = 0.25
_CLOSE_TIMEOUT = 15.0
_LOG_LIMIT = 8 << 20


class TrialResult(NamedTuple):
    ranks: tuple[SmokeRank, ...]
    #: NCCL's log, of all ranks.
    log: str

    @property
    def passed(self) -> bool:
        return all(rank.ending == "passed" for rank in self.ranks)


class Trial(NamedTuple):
    inventory: Inventory
    backend: str
    timeout: float
    #: The message sizes to time.
    sizes: Sequence[int] = ()
    variables: Mapping[str, str] = {}

    def run(self, devices: Sequence[int]) -> TrialResult:
        result, lingering = self._run_here(devices), vendor_of(self.backend).lingering
        if lingering and any(lingering.error in (rank.problem or "") for rank in result.ranks):
            time.sleep(lingering.seconds)
            return self._run_here(devices)
        return result

    def _run_here(self, devices: Sequence[int]) -> TrialResult:
        port, size = spare_port(), len(devices)
        try:
            vendors = launch_variables(self.inventory, self.backend, size, self.timeout)
        except LaunchError as error:
            names = [self.inventory.device_string(self.backend, index) for index in devices]
            first = SmokeRank(rank=0, device=names[0], ending="raised", problem=str(error))
            others = [SmokeRank(rank=rank, device=names[rank], ending="waiting") for rank in range(1, size)]
            return TrialResult((first, *others), "")
        places = [
            (Torchrun(rank, size, rank, size), index, vendors | rank_variables(rank, size, port))
            for rank, index in enumerate(devices)
        ]
        return self._run(places, None, lambda: False)

    def run_in_cluster(self, job: Torchrun, index: int, meeting: str, others_failed: Callable[[], bool]) -> TrialResult:
        """Only this process's own rank. torchrun's variables, and its choice of network, stay as they are."""
        return self._run([(job, index, {})], meeting, others_failed)

    def _run(
        self, places: list[tuple[Torchrun, int, dict[str, str]]], meeting: str | None, others_failed: Callable[[], bool]
    ) -> TrialResult:
        start = time.monotonic()
        children: list[Child] = []
        with contextlib.closing(Scratch("smoke-")) as scratch:
            folder = scratch.path
            try:
                states: list[Json] = []
                for place, index, variables in places:
                    states.append({"rank": place.rank, "device": self.inventory.device_string(self.backend, index)})
                    children.append(self._start(place, index, variables, folder, meeting))
                _watch(children, states, start + self.timeout, others_failed)
                if vendor_of(self.backend).lingering and all(state["ending"] == "passed" for state in states):
                    _let_close(children)
            finally:
                stop_all(children)
            log = "".join(_read_log(path) for path in sorted(folder.glob("nccl-*.log")))
        return TrialResult(tuple(decode(SmokeRank, state) for state in states), log)

    def _start(
        self, place: Torchrun, index: int, variables: dict[str, str], folder: Path, meeting: str | None
    ) -> Child:
        backend = self.inventory.backend(self.backend)
        environment = quiet_environment() | variables | binding(self.inventory, self.backend, index, is_rank=True)
        environment |= self.variables
        if backend.collective == "nccl":
            environment |= {
                "NCCL_DEBUG": "INFO",
                "NCCL_DEBUG_SUBSYS": "INIT,ENV,GRAPH",
                "NCCL_DEBUG_FILE": str(folder / f"nccl-{place.rank}.log"),
            }
        job: dict[str, Any] = {
            "backend": self.backend,
            "loader": backend.loader,
            "collective": backend.collective,
            "index": index,
            "rank": place.rank,
            "world_size": place.world_size,
            "cluster": meeting is not None,
            "meeting": meeting or str(folder / "store"),
            "timeout": self.timeout,
            "sizes": list(self.sizes),
        }
        return Child("pytest_hwmatrix._smoke.rank:main", job, environment)


def _watch(children: list[Child], states: list[Json], deadline: float, others_failed: Callable[[], bool]) -> None:
    pairs = list(zip(children, states, strict=True))
    while time.monotonic() < deadline and not all("ending" in state for state in states):
        wait_for_any(children, min(deadline, time.monotonic() + _POLL))
        for child, state in pairs:
            for message in child.poll():
                state.update(message)
            state["pid"] = child.pid
            if child.ended and "ending" not in state:
                state.update(ending="died", problem=child.ending_with_stderr())
        if any("problem" in state for state in states) or others_failed():
            deadline = min(deadline, time.monotonic() + _GRACE)
    unfinished = [(child, state) for child, state in pairs if "ending" not in state]
    for (_, state), stacks in zip(unfinished, dump_stacks([child for child, _ in unfinished]), strict=True):
        state["ending"] = "waiting" if is_waiting_for_peers(stacks) else "stuck"


def _let_close(children: list[Child]) -> None:
    deadline = time.monotonic() + _CLOSE_TIMEOUT
    for child in children:
        child.channel.send(do="close")
    for child in children:
        child.wait(deadline)


def _read_log(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(_LOG_LIMIT)
