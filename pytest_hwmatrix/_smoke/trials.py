"""The smoke test on one machine or under torchrun, and the search for the pairs of devices that fail it."""

import contextlib
import dataclasses
import itertools
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_hwmatrix._model.backends import NVIDIA
from pytest_hwmatrix._model.codec import Json, decode, encode
from pytest_hwmatrix._model.files import Scratch
from pytest_hwmatrix._model.inventory import Device, Inventory
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._model.words import count_of, listed
from pytest_hwmatrix._probe.host import is_wsl
from pytest_hwmatrix._process.child import Child, Forker, dump_stacks, stop_all, wait_for_any
from pytest_hwmatrix._process.environment import Torchrun, quiet_environment
from pytest_hwmatrix._ranks.results import RankResult
from pytest_hwmatrix._ranks.starting import LaunchError, again_after_cooldown, variables_of_ranks
from pytest_hwmatrix._ranks.stopping import StopPolicy
from pytest_hwmatrix._select.verdict import Verdict, judge
from pytest_hwmatrix._smoke import transport
from pytest_hwmatrix._smoke.outcome import ASK_THE_DOCTOR, SmokeRank, SmokeRun, explain_failure
from pytest_hwmatrix._template import torch_template
from pytest_hwmatrix._vendors.lookup import vendor_of

if TYPE_CHECKING:
    from pytest_hwmatrix._ranks.group import Exchange

_POLL = 0.25
_CLOSE_TIMEOUT = 15.0
_LOG_LIMIT = 8 << 20
DEFAULT_TIMEOUT = 120.0
_SHARED_GPU_TIMEOUT = 45.0
_SHARED = "the ranks shared one device, which says nothing of speed or of links between cards"
#: All the further trials together get this many times the smoke test's own timeout.
BUDGET_FACTOR = 3
# A trial that has no more time than this to start its ranks would fail for that reason alone.
_TRIAL_LIMIT = 45.0
_P2P_REMEDY = (
    "Peer-to-peer transfers are at fault. Set NCCL_P2P_DISABLE=1 for now; for a cure, switch ACS and the IOMMU "
    "off for these cards (`lspci -vvv` shows `SrcValid+` under ACSCtl), or update the driver."
)
# Beyond the timeout, for a process to stop its rank and post its result.
_ALLOWANCE = 15.0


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
    forker: Forker | None = None

    def run(self, devices: Sequence[int]) -> TrialResult:
        return again_after_cooldown(
            self.backend, lambda: self._run_here(devices), lambda result: (rank.problem or "" for rank in result.ranks)
        )

    def _run_here(self, devices: Sequence[int]) -> TrialResult:
        size = len(devices)
        try:
            variables = variables_of_ranks(self.inventory, self.backend, devices, self.timeout)
        except LaunchError as error:
            names = [self.inventory.device_string(self.backend, index) for index in devices]
            first = SmokeRank(rank=0, device=names[0], ending="raised", problem=str(error))
            others = [SmokeRank(rank=rank, device=names[rank], ending="waiting") for rank in range(1, size)]
            return TrialResult((first, *others), "")
        places = [(Torchrun(rank, size, rank, size), index, variables[rank]) for rank, index in enumerate(devices)]
        return self._run(places, None, lambda: False)

    def run_in_cluster(self, job: Torchrun, index: int, meeting: str, others_failed: Callable[[], bool]) -> TrialResult:
        """Only this process's own rank. torchrun's variables, and its choice of network, stay as they are."""
        return self._run(
            [(job, index, vendor_of(self.backend).binding(self.inventory, index, is_rank=True))], meeting, others_failed
        )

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
                have_passed = all(state["ending"] == "passed" for state in states)
                if have_passed and vendor_of(self.backend).needs_orderly_exit():
                    _let_close(children)
            finally:
                stop_all(children)
            log = "".join(_read_log(path) for path in sorted(folder.glob("nccl-*.log")))
        return TrialResult(tuple(decode(SmokeRank, state) for state in states), log)

    def _start(
        self, place: Torchrun, index: int, variables: dict[str, str], folder: Path, meeting: str | None
    ) -> Child:
        backend = self.inventory.backend(self.backend)
        environment = quiet_environment() | variables | dict(self.variables)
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
        return Child("pytest_hwmatrix._smoke.in_rank:main", job, environment, forker=self.forker)


def _watch(children: list[Child], states: list[Json], deadline: float, others_failed: Callable[[], bool]) -> None:
    ranks = [RankResult(rank=position, device=state["device"]) for position, state in enumerate(states)]
    elsewhere = RankResult(rank=len(ranks), device="")  # stands for the ranks of torchrun's other processes
    policy = StopPolicy([rank.device for rank in ranks])

    def look_at(some: list[RankResult]) -> None:
        for rank, stacks in zip(some, dump_stacks([children[rank.rank] for rank in some]), strict=True):
            rank.stacks = stacks

    running = ranks
    while running and time.monotonic() < deadline and not policy.is_hopeless(running, [*ranks, elsewhere], look_at):
        wait_for_any(children, min(deadline, time.monotonic() + _POLL))
        for child, state, rank in zip(children, states, ranks, strict=True):
            for message in child.poll():
                state.update(message)
            if child.ended and "ending" not in state:
                state.update(ending="died", problem=child.ending_with_stderr())
            state["pid"], rank.death = child.pid, state.get("problem")
        elsewhere.death = "failed" if others_failed() else None
        running = [rank for rank in ranks if "ending" not in states[rank.rank]]
    look_at(running)
    for rank in running:
        states[rank.rank]["ending"] = "waiting" if rank.is_waiting else "stuck"


def _let_close(children: list[Child]) -> None:
    deadline = time.monotonic() + _CLOSE_TIMEOUT
    for child in children:
        child.channel.send(do="close")
    for child in children:
        child.wait(deadline)


def _read_log(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(_LOG_LIMIT)


def smoke_test(
    inventory: Inventory,
    backend: str,
    *,
    ranks: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Callable[[str], None] = lambda _: None,
) -> SmokeRun:
    """One rank per device unless `ranks` says otherwise. No process is left when this returns."""
    verdict = judge_smoke_test(inventory, backend, ranks)
    if not verdict.devices:
        return unable(inventory, backend, verdict)
    found = inventory.backend(backend)
    devices = [next(device for device in found.devices if device.index == index) for index in verdict.devices]
    is_real = inventory.evidence == "real"
    sizes = [] if verdict.shares_devices else transport.message_sizes(backend, devices, real=is_real)
    progress(f"running {found.collective} on {backend}, world size {len(devices)}")
    with torch_template(timeout / 2) as forker:
        trial = Trial(inventory, backend, timeout, sizes, forker=forker)
        outcome = trial.run(verdict.devices)
        if verdict.shares_devices:
            run = conclude(trial, outcome)
            return dataclasses.replace(run, notes=(*run.notes, _SHARED))
        run = _against_wiring(conclude(trial, outcome), inventory, devices, outcome.log)
        if is_worth_narrowing(run):
            return narrow(run, trial, verdict.devices, progress)
        if (
            run.status == "passed"
            and (pair := judge_smoke_test(inventory, backend, 2)).shares_devices
            and backend == NVIDIA
        ):
            progress("trying two ranks on the one GPU")
            return dataclasses.replace(run, notes=(*run.notes, _two_ranks_on_one_gpu(trial, pair.devices)))
    return run


def judge_smoke_test(inventory: Inventory, backend: str, ranks: int | None) -> Verdict:
    """Ranks share only a lone device. Among several, a missing one is what the test should find."""
    is_lone = len(inventory.backend(backend).devices) == 1
    return judge(Needs(world_size=ranks or "all"), backend, inventory, ranks_per_device=ranks if is_lone else None)


def unable(inventory: Inventory, backend: str, verdict: Verdict) -> SmokeRun:
    broken = verdict.category == "broken"
    return SmokeRun(
        backend=backend,
        collective=inventory.backend(backend).collective,
        status="failed" if broken else "not-run",
        reason=verdict.reason,
        remedy=ASK_THE_DOCTOR if broken else None,
    )


def conclude(trial: Trial, outcome: TrialResult) -> SmokeRun:
    collective = trial.inventory.backend(trial.backend).collective
    reason = explain_failure(outcome.ranks, trial.timeout)
    remedy, alone = None, len(outcome.ranks) == 1
    if reason is not None:
        warning = transport.first_warning(outcome.log)
        reason += f"; NCCL says: {warning}" if warning else ""
        warnings = "\n".join(line for line in outcome.log.splitlines() if "NCCL WARN" in line)
        if len(trial.inventory.cards_of(trial.backend)) <= 1 and alone and re.search(transport.NO_PEER_QUERY, warnings):
            why = "NCCL does not start on a GPU that has no peer query, such as a Jetson's. One GPU needs no NCCL"
            return SmokeRun(backend=trial.backend, collective=collective, status="not-run", reason=why)
        remedy = _remedy(outcome, f"{warnings}\n{reason}")
    routes, way = transport.read_routes(outcome.log), None
    if collective == "nccl" and not alone:
        way = transport.describe_transport(routes, transport.read_paths(outcome.log))
    library = "NCCL" if collective == "nccl" else collective
    notes = [f"{phase} was not run: {library} lacks it" for phase in outcome.ranks[0].left_out]
    if alone and not reason:
        notes.append(f"{library} loads; one rank proves no transport")
    return SmokeRun(
        backend=trial.backend,
        collective=collective,
        status="failed" if reason else "passed",
        reason=reason,
        remedy=remedy,
        world_size=len(outcome.ranks),
        ranks=outcome.ranks,
        timings=transport.timings(outcome.ranks),
        routes=routes,
        transport=way,
        notes=tuple(notes),
    )


def _remedy(outcome: TrialResult, said: str) -> str:
    if is_wsl() and re.search(r"Cuda failure 999|unknown error", said, re.IGNORECASE):
        return "Under WSL, healthy cards give this error too: update the Windows driver, and try a newer NCCL."
    if remedy := transport.remedy_for(said):
        return remedy
    if all(rank.phase == "start-up" and rank.problem is None for rank in outcome.ranks):
        return "The ranks were still starting: raise the timeout."
    return f"Check the devices named, their links and the kernel log. {ASK_THE_DOCTOR}"


def _against_wiring(run: SmokeRun, inventory: Inventory, devices: list[Device], log: str) -> SmokeRun:
    expected = transport.expectation(inventory, devices)
    warnings = [
        *(
            f"{inventory.device_string(run.backend, device.index)} is left out as {device.trouble}: {device.problem}"
            for device in inventory.backend(run.backend).faulty
        ),
        *transport.transport_warnings(inventory, devices, run.routes, transport.read_paths(log)),
        *filter(None, [transport.bandwidth_warning(run.timings, expected)]),
    ]
    return dataclasses.replace(
        run, expected_bus_bandwidth=expected.bandwidth if expected else None, warnings=tuple(warnings)
    )


def _two_ranks_on_one_gpu(trial: Trial, devices: Sequence[int]) -> str:
    """Nobody has asked for it, so its failure is no fault of the machine."""
    shared = trial._replace(sizes=(), timeout=min(trial.timeout, _SHARED_GPU_TIMEOUT))
    failure = explain_failure(shared.run(devices).ranks, shared.timeout)
    return f"two ranks on one GPU (proves no link between cards): {failure or 'passed'}"


def is_worth_narrowing(run: SmokeRun) -> bool:
    in_transfer = all(rank.phase != "start-up" for rank in run.ranks)
    endings = {rank.ending for rank in run.ranks}
    hang = not endings & {"raised", "died"}
    return run.status == "failed" and run.world_size > 1 and in_transfer and (hang or "wrong data" in endings)


def narrow(run: SmokeRun, trial: Trial, devices: Sequence[int], progress: Callable[[str], None]) -> SmokeRun:
    deadline = time.monotonic() + BUDGET_FACTOR * trial.timeout
    trial = trial._replace(sizes=(), timeout=min(trial.timeout, _TRIAL_LIMIT))
    notes = list(run.notes)
    if run.collective == "nccl":
        progress("trying again with peer-to-peer off")
        cured = trial._replace(variables={"NCCL_P2P_DISABLE": "1"}).run(devices).passed
        notes.append(f"with NCCL_P2P_DISABLE=1 it {'passes' if cured else 'fails too'}")
        run = dataclasses.replace(run, cured_without_p2p=cured, remedy=_P2P_REMEDY if cured else run.remedy)
    suspects = {rank.rank for rank in run.ranks if rank.ending in ("wrong data", "stuck")}
    # On `cpu` every pair is the same pair.
    can_try_pairs = run.backend != "cpu" and judge(Needs(world_size=2), run.backend, trial.inventory).devices
    pairs = list(itertools.combinations(range(len(devices)), 2)) if can_try_pairs else []
    pairs.sort(key=lambda pair: -len(suspects.intersection(pair)))
    failing: list[tuple[str, str]] = []
    for tried, (one, other) in enumerate(pairs):
        names = (run.ranks[one].device, run.ranks[other].device)
        if len(pairs) > 1 and time.monotonic() + trial.timeout > deadline:
            notes.append(f"no time was left for {count_of(len(pairs) - tried, 'pair')}; raise --timeout to try them")
            break
        progress(f"trying {names[0]} with {names[1]} alone")
        if len(pairs) == 1 or not trial.run([devices[one], devices[other]]).passed:
            failing.append(names)
    if pairs:
        found = listed("-".join(pair) for pair in sorted(failing))
        notes.append(f"pairs that fail alone: {found}" if failing else "no pair that was tried fails alone")
    return dataclasses.replace(run, failing_pairs=tuple(sorted(failing)) if pairs else None, notes=tuple(notes))


def common_backends(exchange: "Exchange", own: Sequence[str], timeout: float) -> list[str]:
    """Those of any node, so that a node without its GPUs fails instead of being left out."""
    return list(dict.fromkeys(name for names in exchange.gather("smoke", own, timeout) for name in names or ()))


def cluster_smoke_test(exchange: "Exchange", inventory: Inventory, backend: str, timeout: float) -> SmokeRun:
    job, topic = exchange.job, exchange.new_topic(f"smoke/{backend}")
    verdict = judge(Needs(world_size=job.local_world_size), backend, inventory)
    devices = inventory.backend(backend).devices
    sizes = transport.message_sizes(backend, devices, real=inventory.evidence == "real")
    states = exchange.gather(f"{topic}/ready", [verdict.category, verdict.reason, sizes], timeout + _ALLOWANCE)
    reasons = [(rank, state or ["broken", "it did not answer"]) for rank, state in enumerate(states)]
    reasons = [(rank, state) for rank, state in reasons if state[0] is not None]
    if reasons:
        rank, (category, reason, *_) = reasons[0]
        partly = len(reasons) < job.world_size
        lack = verdict._replace(category="broken" if partly else category, reason=f"rank {rank}: {reason}")
        return unable(inventory, backend, lack)
    trial = Trial(inventory, backend, timeout, min((state[2] for state in states), key=len))
    own = trial.run_in_cluster(
        job,
        verdict.devices[job.local_rank],
        f"{exchange.prefix}/{topic}/group",
        lambda: bool(exchange.peek(f"{topic}/failed")),
    )
    if own.ranks[0].problem:
        exchange.post(f"{topic}/failed", True)
    results = exchange.gather(f"{topic}/result", encode(own.ranks[0]), timeout + _ALLOWANCE)
    ranks = tuple(
        decode(SmokeRank, result) if result else SmokeRank(rank=rank, device=backend, problem="gave no result")
        for rank, result in enumerate(results)
    )
    run = conclude(trial, TrialResult(ranks, own.log))
    return dataclasses.replace(run, notes=(*run.notes, "started by torchrun"))
