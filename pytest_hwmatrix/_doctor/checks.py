"""Every check under its id, from the bus up. The ids are stable."""

from collections.abc import Callable

from pytest_hwmatrix._doctor import cards, choice, collectives, software, visibility, wiring
from pytest_hwmatrix._doctor.model import Finding, Observations, ok
from pytest_hwmatrix._select.contract import Term, backends_meant, breaches
from pytest_hwmatrix._smoke.text import smoke_breaches

CHECKS: dict[str, Callable[[Observations], Finding]] = {
    "visibility.counts": visibility.counts,
    "visibility.mask": visibility.mask,
    "visibility.container": visibility.container,
    "software.torch": software.torch,
    "software.package": software.package,
    "software.autoload": software.autoload,
    "software.driver-library": software.driver_library,
    "software.driver-version": software.driver_version,
    "software.kernels": software.kernels,
    "software.nccl": software.nccl,
    "software.backends": software.backends,
    "cards.lost": cards.lost,
    "cards.compute-mode": cards.compute_mode,
    "cards.mig": cards.mig,
    "cards.models": cards.models,
    "cards.memory-errors": cards.memory_errors,
    "wiring.groups": wiring.groups,
    "wiring.link-count": wiring.link_count,
    "wiring.peer-access": wiring.peer_access,
    "wiring.fabric": wiring.fabric,
    "wiring.pcie-width": wiring.pcie_width,
    "collectives.smoke": collectives.smoke,
    "collectives.speed": collectives.speed,
    "collectives.shared-memory": collectives.shared_memory,
    "collectives.settings": collectives.settings,
    "choice.training": choice.training,
    "choice.device-map": choice.device_map,
}


def run_checks(seen: Observations, terms: list[Term] | None = None) -> dict[str, Finding]:
    findings = {name: check(seen) for name, check in CHECKS.items()}
    return findings | ({"contract": _contract(seen, terms)} if terms else {})


def _contract(seen: Observations, terms: list[Term]) -> Finding:
    found = breaches(terms, seen.inventory)
    if any(term.subject == "smoke" for term in terms):
        meant = backends_meant(terms, seen.inventory)
        runs = [run for run in seen.smoke_runs if run.backend in meant]
        found += smoke_breaches(runs)
        if not found and not runs:
            return Finding("failed", f"promised smoke; it can't run on {', '.join(meant)}", "See software.backends.")
    if not found:
        return ok(f"{','.join(term.text for term in terms)} is met")
    promises = "; ".join(f"promised {breach.promised}, found {breach.found}" for breach in found)
    causes = " ".join(dict.fromkeys(breach.cause for breach in found))
    return Finding("failed", promises, f"Likely cause: {causes} Mend that, or change the terms to fit this runner.")
