"""Gathers what the checks look at. All that is impure about the doctor is here."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from pytest_hwmatrix._doctor.model import Choice, Observations
from pytest_hwmatrix._model.collective_settings import collective_settings
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._probe import sysfs
from pytest_hwmatrix._probe.packages import is_installed
from pytest_hwmatrix._process.child import Child
from pytest_hwmatrix._process.environment import LAUNCHER_VARIABLES, nccl_files, quiet_environment
from pytest_hwmatrix._smoke.local import smoke_test


def observe(inventory: Inventory, timeout: float, progress: Callable[[str], None]) -> Observations:
    root = sysfs.system_root()
    available = [name for name, backend in inventory.backends.items() if backend.status == "available"]
    smoke_runs = tuple(smoke_test(inventory, name, timeout=timeout, progress=progress) for name in available)
    progress("asking accelerate and transformers")
    return Observations(
        inventory=inventory,
        pci_cards=sysfs.pci_cards() if (root / "sys/bus/pci/devices").is_dir() else None,
        nodes={name: len(nodes) for name, nodes in sysfs.device_nodes().items()},
        in_container=_in_container(root),
        on_wsl=sysfs.is_wsl(),
        shm_bytes=shutil.disk_usage(root / "dev/shm").free if (root / "dev/shm").is_dir() else None,
        collective_settings=collective_settings(nccl_files(root) | dict(os.environ)),
        smoke_runs=smoke_runs,
        choices=_ask_libraries(inventory, timeout),
    )


def _in_container(root: Path) -> bool:
    marked = any((root / name).exists() for name in (".dockerenv", "run/.containerenv", ".singularity.d"))
    return marked or "kubepods" in (sysfs.read_text(root / "proc/self/cgroup") or "") or "KUBERNETES_PORT" in os.environ


def _ask_libraries(inventory: Inventory, timeout: float) -> dict[str, Choice]:
    if inventory.versions.get("torch") is None or not is_installed("accelerate"):
        return {}
    questions = ["accelerate", "device_map", *filter(is_installed, ["transformers"])]
    loaders = {name: backend.loader for name, backend in inventory.backends.items() if backend.status == "available"}
    environment = {name: value for name, value in quiet_environment().items() if name not in LAUNCHER_VARIABLES}
    job = {"questions": questions, "loaders": loaders}
    child = Child("pytest_hwmatrix._doctor.ask_libraries:main", job, environment | {"HF_HUB_OFFLINE": "1"})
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
