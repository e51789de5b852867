"""`hwmatrix machines`."""

from argparse import Namespace

from pytest_hwmatrix._report.terminal import grid
from pytest_hwmatrix._select.machines import shipped_machines
from pytest_hwmatrix._settings import Settings


def run(options: Namespace, settings: Settings) -> int:
    rows = [[name, machine.description] for name, machine in shipped_machines().items()]
    print(*grid(rows, ["machine", "description"]), sep="\n")
    return 0
