"""Runs each check under its id, from the bus up. The ids are stable."""

from collections.abc import Callable

from pytest_hwmatrix._doctor import hardware_checks, software_checks
from pytest_hwmatrix._doctor.model import Finding, Observations, failed, ok
from pytest_hwmatrix._model.terms import Term
from pytest_hwmatrix._select.contract import backends_meant, breaches
from pytest_hwmatrix._smoke.outcome import smoke_breaches

CHECKS: dict[str, Callable[[Observations], Finding]] = {
    "visibility.counts": hardware_checks.counts,
    "visibility.mask": hardware_checks.mask,
    "visibility.container": hardware_checks.container,
    "software.torch": software_checks.torch,
    "software.package": software_checks.package,
    "software.autoload": software_checks.autoload,
    "software.driver-library": software_checks.driver_library,
    "software.driver-version": software_checks.driver_version,
    "software.kernels": software_checks.kernels,
    "software.nccl": software_checks.nccl,
    "software.backends": software_checks.backends,
    "cards.lost": hardware_checks.lost,
    "cards.compute-mode": hardware_checks.compute_mode,
    "cards.mig": hardware_checks.mig,
    "cards.models": hardware_checks.models,
    "cards.memory-errors": hardware_checks.memory_errors,
    "wiring.groups": hardware_checks.groups,
    "wiring.link-count": hardware_checks.link_count,
    "wiring.peer-access": hardware_checks.peer_access,
    "wiring.fabric": hardware_checks.fabric,
    "wiring.pcie-width": hardware_checks.pcie_width,
    "collectives.smoke": software_checks.smoke,
    "collectives.speed": software_checks.speed,
    "collectives.shared-memory": software_checks.shared_memory,
    "collectives.settings": software_checks.settings,
    "choice.training": software_checks.training,
    "choice.device-map": software_checks.device_map,
}


def run_checks(seen: Observations, terms: list[Term] | None = None) -> dict[str, Finding]:
    """Return each check's finding by its id. The last is that of the contract, if there are `terms`."""
    findings = {name: check(seen) for name, check in CHECKS.items()}
    if terms:
        findings["contract"] = _contract(seen, terms)
    return findings


def _contract(seen: Observations, terms: list[Term]) -> Finding:
    """Check that the machine keeps a contract, with its smoke tests if it promises those."""
    broken = breaches(terms, seen.inventory)
    if any(term.subject == "smoke" for term in terms):
        meant = backends_meant(terms, seen.inventory)
        runs = [run for run in seen.smoke_runs if run.backend in meant]
        broken += smoke_breaches(runs)
        if not broken and not runs:
            return failed(f"promised smoke; it can't run on {', '.join(meant)}", "See software.backends.")
    if not broken:
        return ok(f"{','.join(term.text for term in terms)} is met")
    promises = "; ".join(f"promised {breach.promised}, found {breach.found}" for breach in broken)
    causes = " ".join(dict.fromkeys(breach.cause for breach in broken))
    return failed(promises, f"Likely cause: {causes} Fix that, or change the terms to fit this runner.")
