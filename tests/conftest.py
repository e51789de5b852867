import functools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from harness import Project
from standins.machine import Machine

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def new_machine(tmp_path_factory):
    @functools.cache
    def nvml_library():
        if sys.platform != "linux" or shutil.which("cc") is None:
            pytest.skip("the stand-in NVML needs Linux and a C compiler")
        library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
        source = Path(__file__).parent / "standins/nvml.c"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        return library

    return lambda: Machine(tmp_path_factory.mktemp("machine"), nvml_library)


@pytest.fixture(scope="session")
def new_project(tmp_path_factory, new_machine):
    """Projects see no accelerator, whatever this machine has, and share one warm cache."""
    bare = new_machine().environment | {"CUDA_VISIBLE_DEVICES": ""} if _has_gpu_driver() else new_machine().environment
    return lambda: Project(tmp_path_factory.mktemp("project"), dict(bare))


@pytest.fixture
def machine(new_machine):
    return new_machine()


@pytest.fixture
def project(new_project):
    return new_project()


def _has_gpu_driver():
    return any(Path("/dev", node).exists() for node in ("nvidiactl", "kfd", "dxg"))
