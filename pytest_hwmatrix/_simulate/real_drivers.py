"""Keeps a process that simulates a GPU away from the host's real ones.

CUDA_VISIBLE_DEVICES can't do it, since it belongs to the simulated cards. Instead, stubs take the names of NVIDIA's
libraries: the loader hands out the first library of a name that it has loaded, and otherwise searches its path.
"""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path

from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._system import NAME as SYSTEM

_DRIVER = "libcuda.so.1"
STUBS = (_DRIVER, "libnvidia-ml.so.1") if SYSTEM == "linux" else ()
#: A variable and value that hide all cards, by the field of `torch.version` that marks the build.
#: These builds link to their runtimes, so no stub can come first.
_HIDING_MASKS = {
    "hip": ("ROCR_VISIBLE_DEVICES", "GPU-0000000000000000"),
    "xpu": ("ONEAPI_DEVICE_SELECTOR", "!*:*"),
}


def hiding_variables(shim: Path, build: Mapping[str, object]) -> dict[str, str]:
    """Return the variables that hide the real cards from a new process with this build of torch."""
    variables = dict(mask for field, mask in _HIDING_MASKS.items() if build.get(field))
    if STUBS:
        folders = [str(shim.parent), os.getenv("LD_LIBRARY_PATH")]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    return variables


def without_hiding_masks(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if (name, value) not in _HIDING_MASKS.values()}


def load_stubs(shim: Path) -> None:
    """Load the stubs into a process that may have started without them on its path. Raises `InputError`."""
    if not STUBS:
        return
    for name in STUBS:
        ctypes.CDLL(str(shim.with_name(name)))
    driver = ctypes.CDLL(_DRIVER)
    if hasattr(driver, "hwmatrix_no_driver"):
        return
    from unittest import mock

    # Importing torch has loaded the real driver. It reads the mask once, when it starts.
    with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""}):
        has_found_cards = driver.cuInit(0) == 0
    if has_found_cards:
        raise InputError("a plugin has already started the real CUDA. Leave it out with `-p no:NAME`.")
