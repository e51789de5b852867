"""Timing whole commands side by side."""

import os
import statistics
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple

Action = Callable[[], object]


class Row(NamedTuple):
    """One measured value, with the figures that it comes from and its target."""

    what: str
    value: float
    unit: str
    basis: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def is_missed(self) -> bool:
        too_high = self.at_most is not None and self.value > self.at_most
        return too_high or (self.at_least is not None and self.value < self.at_least)

    def cells(self) -> list[str]:
        bounds = (("at most", self.at_most), ("at least", self.at_least))
        target = "".join(f"{word} {bound:g}{self.unit}" for word, bound in bounds if bound is not None)
        verdict = ""
        if target:
            verdict = "MISSED" if self.is_missed else "met"
        return [self.what, f"{self.value:.3g}{self.unit}", target, verdict, self.basis]


def ratio(what: str, one: float, other: float, *, at_most: float | None = None, at_least: float | None = None) -> Row:
    return Row(what, one / other, "x", f"{one:.3g} s / {other:.3g} s", at_most, at_least)


def medians(rounds: int, *actions: Action, warm_up: bool = True) -> list[float]:
    """Return each action's median time. They take turns, so that a busy moment hits them alike."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(rounds + warm_up):
        for action, taken in zip(actions, times, strict=True):
            start = time.perf_counter()
            action()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[warm_up:]) for taken in times]


class Workspace:
    """A folder for one group's files, and the commands that run in it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("HWMATRIX_", "PYTEST_"))
        }
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)
        self.environment["GLOO_SOCKET_IFNAME"] = "lo"
        self.environment |= {"HWMATRIX_CACHE_DIR": str(folder / "cache"), "HWMATRIX_LOCK_DIR": str(folder / "locks")}

    def write(self, name: str, text: str) -> None:
        (self.folder / name).write_text(textwrap.dedent(text))

    def python(self, *arguments: str) -> Callable[[], str]:
        def run() -> str:
            command = [sys.executable, *arguments]
            done = subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{' '.join(arguments)} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
            return done.stdout

        return run

    def pytest(self, *arguments: str, plugin: bool = True) -> Callable[[], str]:
        # Other plugins would slow both sides, and so flatter the ratios.
        wanted = {"hwmatrix" if plugin else None, "xdist" if "-n4" in arguments else None}
        blocked = [f"-pno:{entry.name}" for entry in entry_points(group="pytest11") if entry.name not in wanted]
        return self.python("-m", "pytest", "-q", *blocked, *arguments)
