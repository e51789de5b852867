"""Asks accelerate and transformers which devices they would choose."""

import tempfile
import time

from pytest_hwmatrix._doctor.model import Choice
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._probe.host import is_installed
from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._process.child import Child
from pytest_hwmatrix._process.environment import LAUNCHER_VARIABLES, quiet_environment


def ask_libraries(inventory: Inventory, timeout: float) -> dict[str, Choice]:
    """Ask accelerate and transformers for their devices, in a child process that has `timeout` to answer."""
    if inventory.versions.get("torch") is None or not is_installed("accelerate"):
        return {}
    questions = ["accelerate", "device_map", *filter(is_installed, ["transformers"])]
    loaders = {name: backend.loader for name, backend in inventory.backends.items() if backend.status == "available"}
    environment = {name: value for name, value in quiet_environment().items() if name not in LAUNCHER_VARIABLES}
    job = {"questions": questions, "loaders": loaders}
    child = Child(f"{__name__}:answer_questions", job, environment | {"HF_HUB_OFFLINE": "1"})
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
    """Send each library's answer, from the child process.

    The libraries are asked themselves, since their rules change with every release.
    """
    from pytest_hwmatrix._torch.devices import ensure_backend  # it imports torch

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
    """List the devices over which `device_map="auto"` spreads a model."""
    from accelerate.utils import get_max_memory

    return ",".join(map(str, get_max_memory()))


def _transformers() -> str:
    from transformers import TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        return str(TrainingArguments(output_dir=folder, report_to="none").device)
