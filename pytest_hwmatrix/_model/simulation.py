"""The request for simulated devices, and how it reaches other processes."""

import re
from typing import NamedTuple

from pytest_hwmatrix._model.backends import BACKENDS, BUILT_IN, normalise
from pytest_hwmatrix._model.errors import InputError

NAMES = (*(name for name in BACKENDS if name not in BUILT_IN), "sim")
MAX_DEVICES = 64
LOADER = "pytest_hwmatrix._simulate.autoload:autoload"

LIMIT = (
    "this is a limit of the simulation (--hw-simulate), not a bug in the code under test. "
    "Run the test on real hardware."
)
#: Limits that torch words itself, in places that Python can't intercept.
_TORCH_LIMITS = (
    "PrivateUse1HooksInterface|Backend doesn't support|Unknown device type .* for Dlpack|"
    "device \\w+ nyi|Device \\w+ not supported|Expected storage != nullptr|InductorError|BackendCompilerFailed|"
    "has no attribute '_scatter'"
)


class Simulation(NamedTuple):
    name: str
    devices: int

    def __str__(self) -> str:
        return f"{self.name}:{self.devices}"


def limit_note(failure: str) -> str | None:
    return f"torch can't do this on a device written in Python: {LIMIT}" if re.search(_TORCH_LIMITS, failure) else None


def parse_simulation(text: str) -> Simulation:
    name, colon, count = map(normalise, text.partition(":"))
    if name not in NAMES:
        why = f"torch can't simulate {name}, which is built into it" if name in BUILT_IN else "unknown name"
        raise InputError(
            f"--hw-simulate={text}: {why}. Use the neutral --hw-simulate=sim:2 (or one of "
            f"{', '.join(NAMES[:-1])}) to catch placement bugs, or --hw-plan to see what would run on a machine."
        )
    if colon and not (re.fullmatch("[0-9]{1,3}", count) and 1 <= int(count) <= MAX_DEVICES):
        raise InputError(f"--hw-simulate={text}: the count should be from 1 to {MAX_DEVICES}, as in {name}:2.")
    return Simulation(name, int(count) if colon else 1)
