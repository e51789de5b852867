"""The smoke test, and what slows NCCL down."""

from pytest_hwmatrix._doctor.model import Finding, Observations, could_not_run, not_applicable, ok, worst_of
from pytest_hwmatrix._model.backends import BACKENDS
from pytest_hwmatrix._model.sizes import format_size
from pytest_hwmatrix._smoke.results import ASK_THE_DOCTOR
from pytest_hwmatrix._smoke.text import headline

_ENOUGH_SHM = 512 << 20
_NO_NCCL_PAIR = "there are no two GPUs for NCCL to join"
#: (variable, values, what they switch off)
_SLOW_SETTINGS = (
    ("NCCL_P2P_DISABLE", ("1",), "NVLink and PCIe peer transfers"),
    ("NCCL_P2P_LEVEL", ("0", "LOC"), "NVLink and PCIe peer transfers"),
    ("NCCL_SHM_DISABLE", ("1",), "shared memory, which leaves the network between cards without peer access"),
    ("NCCL_NVLS_ENABLE", ("0",), "reduction in the NVLink switch"),
    ("NCCL_IGNORE_DISABLED_P2P", ("1", "2"), "the error about a broken NVLink"),
)
_USE_NCCL = [name for name, spec in BACKENDS.items() if spec.collective == "nccl"]


def smoke(seen: Observations) -> Finding:
    findings = []
    for run in seen.smoke_runs:
        found = "; ".join([headline(run), *run.notes])
        if run.status == "failed":
            findings.append(
                Finding("failed", found, (run.remedy or "").replace(ASK_THE_DOCTOR, "See the other checks."))
            )
        else:
            findings.append(ok(found) if run.status == "passed" else not_applicable(found))
    return worst_of(findings, could_not_run("no backend is available"))


def speed(seen: Observations) -> Finding:
    remedy = "See collectives.settings and the wiring checks, and that no other job is using the cards."
    findings = []
    for run in seen.smoke_runs:
        if run.backend != "cpu" and run.timings:
            fastest = max(timing.bus_bandwidth for timing in run.timings)
            transport = f", transport {run.transport}" if run.transport else ""
            findings.append(ok(f"{run.backend}: up to {fastest:.1f} GB/s of bus bandwidth{transport}"))
            findings += [Finding("warning", warning, remedy) for warning in run.warnings]
    return worst_of(findings, not_applicable("no all-reduce between accelerators was timed"))


def shared_memory(seen: Observations) -> Finding:
    if seen.shm_bytes is None:
        return not_applicable("there is no /dev/shm")
    found = f"/dev/shm has {format_size(seen.shm_bytes)} free"
    if not _has_nccl_pair(seen):
        return not_applicable(f"{found}; {_NO_NCCL_PAIR}")
    if seen.shm_bytes < _ENOUGH_SHM:
        return Finding(
            "warning", f"{found}, which NCCL can exhaust", "Start the container with --shm-size=1g --ulimit memlock=-1."
        )
    return ok(found)


def settings(seen: Observations) -> Finding:
    values = seen.collective_settings
    if not _has_nccl_pair(seen):
        return not_applicable(_NO_NCCL_PAIR)
    without_peers = any(seen.inventory.backend(name).peers == () for name in _USE_NCCL)
    findings = []
    for name, slow_values, what in _SLOW_SETTINGS:
        if values.get(name, "").strip().upper() not in slow_values:
            continue
        if without_peers and "SHM" not in name:
            findings.append(ok(f"{name}={values[name]} costs nothing here, as the cards have no peer access"))
        else:
            remedy = f"Unset {name}, unless it gets round a known fault."
            findings.append(Finding("warning", f"{name}={values[name]} switches off {what}", remedy))
    return worst_of(findings, ok("no setting switches a fast path off"))


def _has_nccl_pair(seen: Observations) -> bool:
    devices = [len(seen.inventory.backend(name).devices) for name in _USE_NCCL]
    return max(len(seen.nvidia_cards()), *devices) > 1
