"""Gathers what the checks look at, and runs each under its id, from the bus up. The ids are stable."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable

from pytest_hwmatrix._doctor import hardware_checks, software_checks
from pytest_hwmatrix._doctor.model import Choice, Finding, Observations, failed, ok
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.secrets import collective_settings
from pytest_hwmatrix._model.terms import Term
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._probe import host
from pytest_hwmatrix._probe.detect import Detected
from pytest_hwmatrix._probe.host import is_installed
from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._process.child import Child
from pytest_hwmatrix._process.environment import LAUNCHER_VARIABLES, nccl_files, quiet_environment
from pytest_hwmatrix._select.contract import backends_meant, breaches
from pytest_hwmatrix._smoke.outcome import smoke_breaches
from pytest_hwmatrix._smoke.trials import smoke_test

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
    findings = {name: check(seen) for name, check in CHECKS.items()}
    return findings | ({"contract": _contract(seen, terms)} if terms else {})


def _contract(seen: Observations, terms: list[Term]) -> Finding:
    found = breaches(terms, seen.inventory)
    if any(term.subject == "smoke" for term in terms):
        meant = backends_meant(terms, seen.inventory)
        runs = [run for run in seen.smoke_runs if run.backend in meant]
        found += smoke_breaches(runs)
        if not found and not runs:
            return failed(f"promised smoke; it can't run on {', '.join(meant)}", "See software.backends.")
    if not found:
        return ok(f"{','.join(term.text for term in terms)} is met")
    promises = "; ".join(f"promised {breach.promised}, found {breach.found}" for breach in found)
    causes = " ".join(dict.fromkeys(breach.cause for breach in found))
    return failed(promises, f"Likely cause: {causes} Fix that, or change the terms to fit this runner.")


def observe(detected: Detected, timeout: float, progress: Callable[[str], None]) -> Observations:
    inventory = detected.inventory
    root = host.system_root()
    nodes = host.device_nodes()
    available = [name for name, backend in inventory.backends.items() if backend.status == "available"]
    smoke_runs = tuple(smoke_test(inventory, name, timeout=timeout, progress=progress) for name in available)
    progress("asking accelerate and transformers")
    return Observations(
        inventory=inventory,
        pci_cards=host.pci_cards() if (root / "sys/bus/pci/devices").is_dir() else None,
        nodes={name: own.given for name, own in nodes.items()},
        withheld={name: len(own.withheld) for name, own in nodes.items()},
        never_set_up=detected.never_set_up,
        in_container=host.is_container(),
        on_wsl=host.is_wsl(),
        shm_bytes=shutil.disk_usage(root / "dev/shm").free if (root / "dev/shm").is_dir() else None,
        collective_settings=collective_settings(nccl_files(root) | dict(os.environ)),
        smoke_runs=smoke_runs,
        choices=_ask_libraries(inventory, timeout),
    )


def _ask_libraries(inventory: Inventory, timeout: float) -> dict[str, Choice]:
    if inventory.versions.get("torch") is None or not is_installed("accelerate"):
        return {}
    questions = ["accelerate", "device_map", *filter(is_installed, ["transformers"])]
    loaders = {name: backend.loader for name, backend in inventory.backends.items() if backend.status == "available"}
    environment = {name: value for name, value in quiet_environment().items() if name not in LAUNCHER_VARIABLES}
    job = {"questions": questions, "loaders": loaders}
    child = Child("pytest_hwmatrix._doctor.checks:answer_questions", job, environment | {"HF_HUB_OFFLINE": "1"})
    answers: dict[str, Choice] = {}
    deadline = time.monotonic() + timeout
    try:
        for message in child.messages_until(deadline):
            question = message.pop("question")
            answers[question] = Choice(**message)
            if len(answers) == len(questions):
                break
        failure = child.ending_with_stderr() if child.ended else f"gave no answer in {timeout:g} s"
    finally:
        child.stop()
    return {question: answers.get(question) or Choice(error=f"failed: its process {failure}") for question in questions}


def answer_questions(channel: Channel, job: Json) -> None:
    """In a child. The libraries are asked themselves, since their rules change with every release."""
    from pytest_hwmatrix._torch.devices import ensure_backend

    for backend, loader in job["loaders"].items():
        ensure_backend(backend, loader)
    askers = {"accelerate": _accelerate, "device_map": _device_map, "transformers": _transformers}
    for question in job["questions"]:
        try:
            channel.send(question=question, value=askers[question]())
        except Exception as error:
            channel.send(question=question, error=f"raised {describe_error(error)}")


def _accelerate() -> str:
    from accelerate import Accelerator

    return str(Accelerator().device)


def _device_map() -> str:
    """The devices over which `device_map="auto"` spreads a model."""
    from accelerate.utils import get_max_memory

    return ",".join(map(str, get_max_memory()))


def _transformers() -> str:
    from transformers import TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        return str(TrainingArguments(output_dir=folder, report_to="none").device)
