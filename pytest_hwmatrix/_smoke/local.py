"""The smoke test on one machine."""

import dataclasses
import re
from collections.abc import Callable

from pytest_hwmatrix._model.backends import NVIDIA
from pytest_hwmatrix._model.inventory import Device, Inventory
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._probe.sysfs import is_wsl
from pytest_hwmatrix._select.patterns import matches
from pytest_hwmatrix._select.verdict import Verdict, judge
from pytest_hwmatrix._smoke import nccl_log, speed
from pytest_hwmatrix._smoke.narrow import is_worth_narrowing, narrow
from pytest_hwmatrix._smoke.results import ASK_THE_DOCTOR, SmokeRun, explain_failure
from pytest_hwmatrix._smoke.trial import Trial, TrialResult

DEFAULT_TIMEOUT = 120.0
_SHARED_GPU_TIMEOUT = 45.0
_SHARED_GPU = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_MAX_CTAS": "4"}


def smoke_test(
    inventory: Inventory,
    backend: str,
    *,
    ranks: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Callable[[str], None] = lambda _: None,
) -> SmokeRun:
    """One rank per device unless `ranks` says otherwise. No process is left when this returns."""
    verdict = judge(Needs(world_size=ranks or "all"), backend, inventory)
    if not verdict.devices:
        return unable(inventory, backend, verdict)
    found = inventory.backend(backend)
    devices = [next(device for device in found.devices if device.index == index) for index in verdict.devices]
    trial = Trial(inventory, backend, timeout, speed.message_sizes(backend, devices, real=inventory.evidence == "real"))
    progress(f"running {found.collective} on {backend}, world size {len(devices)}")
    outcome = trial.run(verdict.devices)
    run = _against_wiring(conclude(trial, outcome), inventory, devices, outcome.log)
    if is_worth_narrowing(run):
        return narrow(run, trial, verdict.devices, progress)
    lone_gpu = backend == NVIDIA and len(found.devices) == 1
    if run.status == "passed" and lone_gpu and matches(inventory.versions.get("nccl") or "", ">=2.30"):
        progress("trying two ranks on the one GPU")
        return dataclasses.replace(run, notes=(*run.notes, _two_ranks_on_one_gpu(trial, devices[0].index)))
    return run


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
        warning = nccl_log.first_warning(outcome.log)
        reason += f"; NCCL says: {warning}" if warning else ""
        warnings = "\n".join(line for line in outcome.log.splitlines() if "NCCL WARN" in line)
        if len(trial.inventory.cards_of(trial.backend)) <= 1 and alone and re.search(nccl_log.NO_PEER_QUERY, warnings):
            why = "NCCL does not start on a GPU that has no peer query, such as a Jetson's. One GPU needs no NCCL"
            return SmokeRun(backend=trial.backend, collective=collective, status="not-run", reason=why)
        remedy = _remedy(outcome, f"{warnings}\n{reason}")
    routes, transport = nccl_log.read_routes(outcome.log), None
    if collective == "nccl" and not alone:
        transport = nccl_log.describe_transport(routes, nccl_log.read_paths(outcome.log))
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
        timings=speed.timings(outcome.ranks),
        routes=routes,
        transport=transport,
        notes=tuple(notes),
    )


def _remedy(outcome: TrialResult, said: str) -> str:
    if is_wsl() and re.search(r"Cuda failure 999|unknown error", said, re.IGNORECASE):
        return "Under WSL, healthy cards give this error too: update the Windows driver, and try a newer NCCL."
    if remedy := nccl_log.remedy_for(said):
        return remedy
    if all(rank.phase == "start-up" and rank.problem is None for rank in outcome.ranks):
        return "The ranks were still starting: raise the timeout."
    return f"Check the devices named, their links and the kernel log. {ASK_THE_DOCTOR}"


def _against_wiring(run: SmokeRun, inventory: Inventory, devices: list[Device], log: str) -> SmokeRun:
    expected = speed.expectation(inventory, devices)
    warnings = [
        *(
            f"{inventory.device_string(run.backend, device.index)} is left out as {device.trouble}: {device.problem}"
            for device in inventory.backend(run.backend).faulty
        ),
        *speed.transport_warnings(inventory, devices, run.routes, nccl_log.read_paths(log)),
        *filter(None, [speed.bandwidth_warning(run.timings, expected)]),
    ]
    return dataclasses.replace(
        run, expected_bus_bandwidth=expected.bandwidth if expected else None, warnings=tuple(warnings)
    )


def _two_ranks_on_one_gpu(trial: Trial, index: int) -> str:
    """NCCL calls this mode experimental, so its failure is no fault of the machine."""
    shared = trial._replace(sizes=(), timeout=min(trial.timeout, _SHARED_GPU_TIMEOUT), variables=_SHARED_GPU)
    failure = explain_failure(shared.run([index, index]).ranks, shared.timeout)
    return f"two ranks on one GPU (experimental; proves no link between cards): {failure or 'passed'}"
