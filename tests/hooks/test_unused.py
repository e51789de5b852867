"""A suite that uses nothing of ours sees no change at all."""

import re

import pytest

from harness import needs

FOREIGN_SUITE = """
import unittest
import pytest

@pytest.mark.parametrize("n", [2, 1])
def test_own_names(device, dtype, backend, n): ...

@pytest.mark.distributed
@pytest.mark.requires_backend
def test_own_markers(): ...

@pytest.mark.skip(reason="old")
def test_skipped(): ...

class Old(unittest.TestCase):
    def test_it(self): ...
"""
FOREIGN_CONFTEST = """
import pytest

def pytest_addoption(parser):
    parser.addoption("--device")

def pytest_configure(config):
    config.addinivalue_line("markers", "distributed")
    config.addinivalue_line("markers", "requires_backend")

def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", ["cuda", "cpu"], scope="session")

@pytest.fixture(params=["half"])
def dtype(request): ...

@pytest.fixture
def backend(): ...
"""


def test_it_imports_nothing_heavy_starts_no_process_and_writes_no_file(project, machine):
    project.on(machine).write(
        "sitecustomize.py",
        """
        import sys
        started = []
        sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.fork") and started.append(event))
        """,
    ).write(
        "test_it.py",
        """
        import sys, sitecustomize
        def test_it():
            heavy = {"torch", "pynvml", "filelock", "psutil", "tabulate", "pytest_hwmatrix._hooks.engine"}
            assert not heavy & set(sys.modules)
            assert sitecustomize.started == []
        """,
    )
    project.write("test_not_selected.py", "import pytest\n@pytest.mark.hw_distributed(2)\ndef test_it(): ...")
    run = project.pytest("test_it.py", "--hw-backends=cpu,cuda", PYTHONPATH=str(project.folder))
    assert run.outcomes == {"test_it": "passed"}, run
    assert not {"cache", "locks"} & {path.name for path in machine.folder.iterdir()}


@pytest.mark.parametrize("options", [["-v"], pytest.param(["-n2", "-q"], marks=needs("xdist"))], ids=["alone", "xdist"])
def test_ids_order_outcomes_and_output_are_the_same(project, options):
    project.write("conftest.py", FOREIGN_CONFTEST).write("test_it.py", FOREIGN_SUITE)
    runs = [project.pytest(*options, "--device=x", "--strict-markers", *extra) for extra in ([], ["-p", "no:hwmatrix"])]
    with_us, without = (re.sub(r"plugins: .*\n| in [\d.]+s|=|(?m:^[.s]+ )", "", run.stdout) for run in runs)
    assert with_us == without
    assert runs[0].outcomes == runs[1].outcomes
    assert len(runs[0].cases) == 7
    assert not any(case.properties for case in runs[0].cases.values())


def test_collecting_a_marked_suite_touches_nothing(project):
    project.write(
        "test_it.py",
        """
        import pytest
        @pytest.mark.hw_distributed(world_size=2)
        def test_it(hw_device): ...
        """,
    ).write(
        "conftest.py",
        """
        import os, sys, psutil
        def pytest_unconfigure():
            names = [name for name in os.environ if name.startswith(("RANK", "WORLD_SIZE", "MASTER_"))]
            print("found", names, "torch" in sys.modules, "pynvml" in sys.modules, psutil.Process().children())
        """,
    )
    lines = project.pytest("--collect-only", "-q", "--hw-refresh").stdout.splitlines()
    assert (lines[0], lines[-1]) == ("test_it.py::test_it[cpu]", "found [] False False []")
