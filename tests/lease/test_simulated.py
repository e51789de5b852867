"""Simulated cards belong to one run, with its workers and the runs that its tests start."""

import pytest

from harness import finish, needs, posix_only, wait_until
from pytest_hwmatrix._process.environment import spare_port

pytestmark = needs("torch", "xdist")

SUITE = """
import os, subprocess, sys, time, pytest
from pathlib import Path
pytestmark = pytest.mark.requires_accelerator
OPTIONS = ["--hw-simulate=sim:1", "--hw-lock-timeout=1", "-p", "no:randomly", "-p", "no:cacheprovider"]

def start(name):
    return subprocess.Popen([sys.executable, "-m", "pytest", *OPTIONS, "-k", name], env={}, stdout=subprocess.PIPE)

@pytest.mark.hw_exclusive
def test_holds():
    Path("holding").touch()
    while not Path("release").exists():
        time.sleep(0.05)

def test_wants(): ...

@pytest.mark.hw_exclusive
def test_starts_two_runs():
    holder = start("holds")
    while not Path("holding").exists():
        assert holder.poll() is None, holder.stdout.read()
        time.sleep(0.05)
    output = start("wants").communicate()[0]
    Path("release").touch()
    holder.communicate()
    assert holder.returncode == 0
    assert f"still behind pid {holder.pid} ".encode() in output
"""
#: The first process to come holds every card until another has given up waiting.
TAKING_TURNS = """
import time, pytest
from pathlib import Path

@pytest.mark.min_gpus(2)
def test_it():
    deadline = time.monotonic() + 60
    while not Path("has given up").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
"""
NOTING_ERRORS = """
from pathlib import Path

def pytest_runtest_logreport(report):
    if report.failed:
        Path("has given up").touch()
"""


def test_unrelated_runs_do_not_wait_for_each_other(project):
    project.write("test_it.py", SUITE)
    holder = project.start(*project.pytest_command("--hw-simulate=sim:1", "-k", "holds"))
    try:
        wait_until((project.folder / "holding").exists)
        run = project.pytest("--hw-simulate=sim:1", "--hw-lock-timeout=1", "-k", "wants")
    finally:
        project.write("release", "")
        finish(holder)
    assert run.outcomes == {"test_wants": "passed"}, run


@posix_only
def test_nested_runs_borrow_the_cards_and_queue_for_them(project):
    run = project.write("test_it.py", SUITE).pytest("--hw-simulate=sim:1", "-k", "two_runs")
    assert run.outcomes == {"test_starts_two_runs": "passed"}, run


@pytest.mark.parametrize(
    ("launcher", "options"),
    [
        ([], ["-n2", "--dist=each"]),
        pytest.param(
            ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port={}"],
            [],
            marks=posix_only,
        ),
    ],
    ids=["xdist", "torchrun"],
)
def test_the_processes_of_one_run_queue_for_its_cards(project, launcher, options):
    project.write("test_it.py", TAKING_TURNS).write("conftest.py", NOTING_ERRORS)
    command = project.pytest_command("--hw-simulate=sim:2", "--hw-lock-timeout=1", *options)
    run = project.python(*(argument.format(spare_port()) for argument in launcher), *command)
    assert "after 1 s it is still behind pid" in run.stdout, run
