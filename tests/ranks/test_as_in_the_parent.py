"""What pytest's own process has decided holds in a rank, and what a rank's session decides counts."""

import pytest

from harness import linux_only, needs

pytestmark = needs("torch")

CONFTEST = """
import pytest, standins.async_errors

def pytest_collection_modifyitems(items):
    are_several = len({item.path for item in items}) > 1
    for item in items:
        if ("in_the_parent" if are_several else "in_a_rank") in item.name:
            item.add_marker(pytest.mark.xfail(strict=True, raises=KeyError))
        if are_several and "filtered" in item.name:
            item.add_marker(pytest.mark.filterwarnings("error"))
"""
KILLS = (
    "from standins.async_errors import poison\nimport torch\ndef test_kills(): torch.ones(1, device='sim'); poison()"
)
AFTERWARDS = '''
import warnings

def documented():
    """
    >>> 1 + 1
    3
    """

def test_marked_in_the_parent_and_passes(): ...
def test_marked_in_the_parent_and_fails(): raise KeyError
def test_marked_in_the_parent_and_fails_otherwise(): raise OSError
def test_marked_in_a_rank(): raise KeyError
def test_filtered(): warnings.warn("as planned")
def test_last(): ...
'''


def test_after_a_dead_context_doctests_fail_and_the_parents_marks_stand(project):
    project.write("conftest.py", CONFTEST).write("test_a.py", KILLS).write("test_b.py", AFTERWARDS)
    run = project.pytest("--hw-simulate=sim", "--hw-default-backend=sim", "--doctest-modules")
    assert run.outcomes == {
        "test_kills": "failed",
        "test_b.documented": "failed",
        "test_marked_in_the_parent_and_passes": "failed",
        "test_marked_in_the_parent_and_fails": "xfailed",
        "test_marked_in_the_parent_and_fails_otherwise": "failed",
        "test_marked_in_a_rank": "failed",
        "test_filtered": "failed",
        "test_last": "passed",
    }, run
    assert "Expected:" in run.cases["test_b.documented"].text


def test_unittests_skips_are_judged_with_all_devices_in_sight(project):
    source = """
        import unittest, pytest, torch
        pytestmark = [pytest.mark.requires_accelerator, pytest.mark.hw_distributed(2)]
        has_four = torch.sim.device_count() >= 4

        @unittest.skipUnless(has_four, "needs 4")
        def test_function(): assert 0

        @unittest.skipIf(not has_four, "needs 4")
        class TestClass(unittest.TestCase):
            def test_method(self): assert 0

        @unittest.skipIf(has_four, "needs fewer")
        def test_skipped(): assert 0
        """
    run = project.write("test_it.py", source).pytest("--hw-simulate=sim:4")
    assert run.outcomes == {"test_function[sim]": "failed", "test_method": "failed", "test_skipped[sim]": "skipped"}


@pytest.mark.parametrize("options", [[], pytest.param(["-n1"], marks=[needs("xdist"), pytest.mark.variation])])
def test_a_conftests_session_finishes_in_the_rank_and_its_verdict_counts(project, options):
    conftest = """
        import sys
        def pytest_sessionfinish(session):
            if hasattr(sys, "leaked"):
                print("a handle has leaked")
                session.exitstatus = 7
        """
    project.write("conftest.py", conftest)
    project.write("test_it.py", "import sys, pytest\n@pytest.mark.hw_isolated\ndef test_it(): sys.leaked = True")
    run = project.pytest(*options)
    assert run.status == 7, run
    assert set(run.outcomes.values()) == {"passed"}, run
    assert "a handle has leaked" in run.stdout


def test_only_a_rank_that_dies_or_hangs_has_crashed(project):
    source = """
        import os, pytest
        pytestmark = pytest.mark.hw_distributed(2)

        def test_raises(hw_rank):
            if hw_rank.rank: raise TimeoutError("download timed out after 5 s")

        def test_dies(hw_rank):
            if hw_rank.rank: os.abort()
        """
    project.write("test_it.py", source).pytest("--hw-report=run.json")
    project.hwmatrix("known", "known.txt", "run.json")
    assert project.read("known.txt").endswith("crash  test_it.py::test_dies\nfail   test_it.py::test_raises\n")


def test_ranks_run_uncompared_on_a_torch_that_they_can_not_watch(project):
    project.write("conftest.py", "import torch\ndel torch._C._dispatch_keyset_full_after")
    source = "import pytest, torch\n@pytest.mark.hw_distributed(2)\ndef test_it(): torch.distributed.barrier()"
    project.write("heavy.py", "import threading as t\nt.Thread(target=t.Event().wait, daemon=True).start()")
    run = project.write("test_it.py", source).pytest("-o", "hw_preload=heavy")
    assert run.status == 0, run
    assert "note: the ranks' collectives were not compared" in run.stdout
    assert "note: ranks start as fresh interpreters" in run.stdout


@linux_only
def test_the_store_of_a_tests_own_group_listens_on_loopback(project):
    source = """
        import psutil, pytest, torch.distributed as dist

        @pytest.mark.hw_distributed(2, init_group=False)
        def test_it():
            dist.init_process_group("gloo")
            dist.barrier()
            listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
            assert set(listening) == {"127.0.0.1"}
            dist.destroy_process_group()
        """
    run = project.write("test_it.py", source).pytest()
    assert run.status == 0, run
