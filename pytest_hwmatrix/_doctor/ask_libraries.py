"""Runs in a child: asks accelerate and transformers themselves, since their rules change with every release."""

import tempfile

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._torch.loading import ensure_backend


def main(channel: Channel, job: Json) -> None:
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
