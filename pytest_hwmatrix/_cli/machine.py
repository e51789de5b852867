"""The commands about this machine: `show`, `machines`, `smoke` and `doctor`."""

import platform
import textwrap
from argparse import Namespace
from collections import Counter

from pytest_hwmatrix._doctor.checks import run_checks
from pytest_hwmatrix._doctor.model import Finding
from pytest_hwmatrix._doctor.observe import observe
from pytest_hwmatrix._model.backends import check_name, normalise
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.words import printable
from pytest_hwmatrix._probe.detect import detect, look_up
from pytest_hwmatrix._process.environment import Torchrun, claim_torchrun
from pytest_hwmatrix._report.hardware import header_lines, overview
from pytest_hwmatrix._report.layout import grid, print_json, progress
from pytest_hwmatrix._select.contract import check_names, parse_contract
from pytest_hwmatrix._select.machines import shipped_machines
from pytest_hwmatrix._settings import Settings
from pytest_hwmatrix._smoke.outcome import SCHEMA, SmokeRun, describe
from pytest_hwmatrix._smoke.trials import DEFAULT_TIMEOUT, cluster_smoke_test, common_backends, smoke_test

#: Each rank costs a process with its own torch, and the CPU sets no limit of its own.
_MOST_RANKS = 256
_DOCTOR_SCHEMA = 1
_LABELS = {"ok": "ok", "warning": "WARNING", "failed": "FAILED", "not-applicable": "n/a"}
_WIDTH = 120
_MARGIN = 36


def show(options: Namespace, settings: Settings) -> int:
    """Print this machine's backends, devices, links and versions."""
    with progress() as show_step:
        show_step("probing")
        inventory = detect(settings, refresh=options.refresh)
    if options.json:
        print_json(inventory)
    else:
        print(*overview(inventory), sep="\n")
    return 0


def machines(options: Namespace, settings: Settings) -> int:
    """Print the machine descriptions that ship with the package."""
    rows = [[name, machine.description] for name, machine in shipped_machines().items()]
    print(*grid(rows, ["machine", "description"]), sep="\n")
    return 0


def smoke(options: Namespace, settings: Settings) -> int:
    """Run the smoke test on each backend. The command passes if none has failed, and at least one has run."""
    job = claim_torchrun()
    timeout = options.timeout or DEFAULT_TIMEOUT
    if options.ranks is not None:
        _check_ranks(options.ranks, job)
    with progress() as show_step:
        show_step("probing")
        inventory = detect(settings)
        chosen = list(settings.backends) if options.backend is None else [normalise(options.backend)]
        backends = chosen or inventory.present()
        for name in backends:
            check_name(name, [*inventory.backends, *settings.extra_backends])
        if job is None:
            runs = [
                smoke_test(inventory, name, ranks=options.ranks, timeout=timeout, progress=show_step)
                for name in backends
            ]
        else:
            runs = _run_in_cluster(job, inventory, backends, timeout, settings.probe_timeout)
    if job is None or job.rank == 0:
        if options.json:
            print_json({"schema": SCHEMA, "evidence": inventory.evidence, "runs": runs})
        else:
            label = "" if inventory.evidence == "real" else f"({inventory.evidence}) "
            print(*(label + describe(run) for run in runs), sep="\n")
    statuses = {run.status for run in runs}
    return int("failed" in statuses or "passed" not in statuses)


def _check_ranks(ranks: int, job: Torchrun | None) -> None:
    subject = f"--ranks={ranks}: the number of ranks"
    if job is None and ranks > _MOST_RANKS:
        raise InputError(f"{subject} is at most {_MOST_RANKS}.")
    if job is not None and ranks != job.world_size:
        raise InputError(f"{subject} is torchrun's to choose, and it has started {job.world_size}.")


def _run_in_cluster(
    job: Torchrun, inventory: Inventory, backends: list[str], timeout: float, probe_timeout: float
) -> list[SmokeRun]:
    """Run the smoke test with torchrun's other ranks, on the backends that they all have."""
    from pytest_hwmatrix._ranks.group import Exchange  # it imports torch

    exchange = Exchange(job, timeout + probe_timeout)  # another node may still be probing
    try:
        names = common_backends(exchange, backends, timeout + probe_timeout)
        return [cluster_smoke_test(exchange, inventory, name, timeout) for name in names]
    finally:
        exchange.leave(timeout)


def doctor(options: Namespace, settings: Settings) -> int:
    """Probe afresh, run every check, and print the findings with their remedies."""
    contract = ",".join(options.expect) if options.expect is not None else settings.expect
    terms = [] if contract is None else parse_contract(contract)
    with progress() as show_step:
        show_step("probing")
        detected = look_up(settings._replace(expect=contract), refresh=True)
        inventory = detected.inventory
        check_names(terms, [*inventory.backends, *settings.extra_backends])
        findings = run_checks(observe(detected, settings.probe_timeout, show_step), terms)
    if options.json:
        checks = [{"id": name, **finding._asdict()} for name, finding in findings.items()]
        print_json({"schema": _DOCTOR_SCHEMA, "evidence": inventory.evidence, "checks": checks, "inventory": inventory})
    else:
        print(*_doctor_lines(inventory, findings), sep="\n")
    return int(any(finding.status == "failed" for finding in findings.values()))


def _doctor_lines(inventory: Inventory, findings: dict[str, Finding]) -> list[str]:
    lines = [header_lines(inventory)[0], f"Python {platform.python_version()} on {platform.platform()}", ""]
    for name, finding in findings.items():
        lines += _wrapped(f"{_LABELS[finding.status]:8}{name}", finding.found)
        if finding.remedy:
            lines += _wrapped("", f"-> {finding.remedy}")
    counts: Counter[str] = Counter(finding.status for finding in findings.values())
    return [*lines, "", ", ".join(f"{counts[status]} {status}" for status in _LABELS)]


def _wrapped(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=label.ljust(_MARGIN),
        subsequent_indent=" " * _MARGIN,
        break_long_words=False,
        break_on_hyphens=False,
    )
