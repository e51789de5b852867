"""In a rank: xdist's fixtures, as the worker that started the rank has them."""

import os

import pytest


@pytest.fixture(scope="session")
def worker_id() -> str:
    return os.environ["PYTEST_XDIST_WORKER"]


@pytest.fixture(scope="session")
def testrun_uid() -> str:
    return os.environ["PYTEST_XDIST_TESTRUNUID"]
