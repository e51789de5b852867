"""Small models on simulated CUDA, against the CPU."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Row, Workspace, ratio
from pytest_hwmatrix._settings import Settings
from pytest_hwmatrix._simulate.activate import activated

SCRIPT = str(Path(__file__).with_name("on_simulated_device.py"))


def measure(space: Workspace) -> list[Row]:
    with simulating(space, "cuda:2"):
        seconds = json.loads(space.python(SCRIPT, "time")())
    return [
        ratio("simulated cuda: a training step / CPU", *seconds["step"], at_most=1.35),
        ratio("simulated cuda: a two-layer Llama's generate / CPU", *seconds["generate"], at_most=1.35),
    ]


@contextlib.contextmanager
def simulating(space: Workspace, machine: str) -> Iterator[None]:
    """Give the workspace's commands that simulated machine."""
    settings = Settings(simulate=machine, cache_dir=str(space.folder / "cache"))
    with activated(settings, space.folder, print):
        space.environment = dict(os.environ)
        yield
