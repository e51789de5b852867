import ctypes.util
import functools
import importlib.metadata
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from harness import Project
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.inventory import OLDEST_TO_SIMULATE, is_older
from pytest_hwmatrix._simulate.shim.build import built_shim
from standins.machine import Machine
from standins.nvidia import LIBRARY_NOT_FOUND

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")
# A shell starts its background jobs with Ctrl-C ignored, and the runs that we interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_itemcollected(item):
    if {"new_machine", "browser"}.isdisjoint(item.fixturenames) and item.path.parent.name not in ("hardware", "system"):
        item.add_marker("quick")


def pytest_collection_modifyitems(items):
    """The quick tests go last, where they keep all workers busy to the end."""
    slow_files = {item.path for item in items if not item.get_closest_marker("quick")}
    items.sort(key=lambda item: item.path not in slow_files)


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    """Call it for the library, which is built once."""

    def build():
        own = tmp_path_factory.getbasetemp()
        shared = os.environ.get("TESTS_SHIM_DIR") or (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own)
        try:
            return built_shim("cuda", Path(shared), lambda text: None)
        except InputError as error:
            if "failed" in str(error):
                raise
            pytest.skip(f"the stand-in cards can't be built: {error}")

    return build


@pytest.fixture(scope="session")
def new_machine(tmp_path_factory, shim):
    @functools.cache
    def nvml_library():
        if sys.platform != "linux" or shutil.which("cc") is None:
            pytest.skip("the stand-in NVML needs Linux and a C compiler")
        library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
        source = Path(__file__).parent / "standins/nvml.c"
        subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True)
        return library

    has_real_nvml = ctypes.util.find_library("nvidia-ml") is not None

    def new(*, torch_as_installed=False):
        """It has no accelerator and a CPU build of torch, whatever is really here, until a test adds to it."""
        machine = Machine(tmp_path_factory.mktemp("machine"), nvml_library, shim)
        if _has_accelerator_build() and not torch_as_installed:
            machine.patch_torch("other_builds", "cpu")
        if is_older(_torch_version(), OLDEST_TO_SIMULATE):
            machine.vendor = lambda *_, **__: pytest.skip(f"the stand-in vendors need torch {OLDEST_TO_SIMULATE}")
        return machine.nvml([], init=LIBRARY_NOT_FOUND) if has_real_nvml else machine

    return new


@pytest.fixture(scope="session")
def new_project(tmp_path_factory, new_machine):
    """Projects share one machine, and so one warm cache."""
    machines = {True: new_machine(), False: new_machine().without_torch()}
    return lambda has_torch=True: Project(tmp_path_factory.mktemp("project"), dict(machines[has_torch].environment))


@pytest.fixture(scope="session")
def npu(new_machine):
    """For tests that only need its two cards, and so can share one probe."""
    return new_machine().vendor("npu")


@pytest.fixture(scope="session")
def one_npu(new_machine):
    return new_machine().vendor("npu", count=1)


@pytest.fixture
def machine(new_machine):
    return new_machine()


@pytest.fixture
def project(new_project, request):
    """It has torch only if the test `needs` that, since each probe and each template would import it."""
    return new_project(any("torch" in mark.kwargs.get("modules", ()) for mark in request.node.iter_markers("skipif")))


@functools.cache
def _torch_version():
    return importlib.metadata.version("torch") if importlib.util.find_spec("torch") else ""


def _has_accelerator_build():
    return bool(_torch_version()) and not _torch_version().endswith("+cpu")
