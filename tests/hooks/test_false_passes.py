"""Inputs that once gave a green result, or another than plain pytest gives."""

import pytest

from harness import needs, posix_only

DEAD_CONTEXT = """
import pytest, torch
from standins.async_errors import poison as kill_the_context
"""
MOCKS = """
import os, pytest

@pytest.mark.hw_distributed(2)
@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize(
    "target", "socket.socket.sendall socket.socket.send json.dumps json.loads os.write os.getpid time.time".split()
)
def test_mocked(target, right, monkeypatch):
    monkeypatch.setattr(target, lambda *args, **kwargs: 1)
    assert right

@pytest.mark.hw_isolated
def test_forgets_to_exit():
    if os.fork() == 0:
        return
    os.wait()
    assert 0, "the real process fails"

@pytest.mark.hw_isolated
def test_child_exits_with_a_status():
    if os.fork() == 0:
        raise SystemExit(3)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 3
"""


def reported(project):
    return {
        result["nodeid"].partition("::")[2]: result["outcome"] for result in project.read_json("run.json")["results"]
    }


@needs("torch")
def test_a_dead_context_excuses_nothing_in_later_tests(project):
    tests = """
@pytest.mark.xfail
@pytest.mark.requires_accelerator
def test_kills(): kill_the_context()
def test_plain(): assert 1 == 2
@pytest.mark.requires_backend("cpu")
def test_cpu(): assert 1 == 2
@pytest.fixture
def bad():
    yield
    raise OSError("teardown")
def test_teardown(bad): ...
"""
    run = project.write("test_it.py", DEAD_CONTEXT + tests).pytest("--hw-simulate=sim")
    assert run.status == 1, run
    assert list(run.outcomes.values()) == ["xfailed", "failed", "failed", "error"], run


@needs("torch")
def test_a_dead_context_excuses_only_what_repeats_its_fault(project):
    tests = """
@pytest.fixture(scope="session")
def database():
    yield
    raise OSError("could not close the database")
@pytest.mark.requires_accelerator
def test_kills(database): kill_the_context()
def test_last(): ...
"""
    run = project.write("test_it.py", DEAD_CONTEXT + tests).pytest("--hw-simulate=sim")
    assert "1 failed, 1 passed, 1 error" in run.stdout, run
    assert "could not close the database" in run.stdout


@needs("pytest_rerunfailures")
@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_subtests_count_whatever_the_order_of_their_reports(project):
    project.write(
        "test_it.py",
        """
        import unittest, pytest
        where = pytest.mark.parametrize("where", ["here", pytest.param("apart", marks=pytest.mark.hw_isolated)])
        @where
        def test_fails(subtests, where):
            with subtests.test(): assert 0
        @where
        def test_all_skip(subtests, where):
            with subtests.test(): pytest.skip("not today")
        @where
        def test_one_skips(subtests, where):
            with subtests.test(): pytest.skip("not today")
            with subtests.test(): ...
        class Old(unittest.TestCase):
            def test_fails(self):
                with self.subTest(): assert 0
        """,
    ).pytest("--reruns=1", "--hw-report=run.json")
    outcomes = {"fails": "failed", "all_skip": "skipped", "one_skips": "passed"}
    expected = {f"test_{name}[{where}]": outcome for name, outcome in outcomes.items() for where in ("here", "apart")}
    assert reported(project) == expected | {"Old::test_fails": "failed"}
    assert project.hwmatrix("merge", "run.json", "--strict").status == 1


@needs("torch")
@posix_only
def test_mocks_and_forks_never_reach_the_channel(project):
    run = project.write("test_it.py", MOCKS).pytest()
    assert list(run.outcomes.values()) == ["failed", "passed"] * 7 + ["failed", "passed"], run
    assert all("assert False" in case.message for name, case in run.cases.items() if "False" in name)
    assert "the real process fails" in run.cases["test_forgets_to_exit"].message


@needs("torch", "pytest_socket")
def test_ranks_start_where_sockets_are_forbidden(project):
    source = (
        "import pytest\n@pytest.mark.hw_distributed(2)\n@pytest.mark.parametrize('n', [0, 1])\ndef test_it(n): assert n"
    )
    run = project.write("test_it.py", source).with_plugin("socket").pytest("--disable-socket")
    assert list(run.outcomes.values()) == ["failed", "passed"], run


@needs("torch")
def test_a_phase_that_a_rank_never_reported_is_an_error(project):
    project.write(
        "test_it.py",
        """
        import pytest

        class Hijack:
            @pytest.hookimpl(tryfirst=True)
            def pytest_runtest_protocol(self):
                return True

        @pytest.fixture
        def hijack(pytestconfig):
            pytestconfig.pluginmanager.register(Hijack())

        pytestmark = pytest.mark.hw_distributed(1)
        def test_first(hijack): ...
        @pytest.mark.xfail
        def test_second(): ...
        """,
    )
    run = project.pytest()
    assert run.outcomes == {"test_first[cpu]": "passed", "test_second[cpu]": "error"}, run
    assert "did not report its setup" in run.stdout


@needs("torch")
def test_a_fixture_that_pytest_did_not_rebuild_is_an_error(project, npu):
    project.on(npu).write(
        "conftest.py",
        """
        import pytest
        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_runtest_setup(item):
            # As a pytest would that no longer compares a cached fixture's key.
            for fixture in item._fixtureinfo.name2fixturedefs["hw_device"]:
                if fixture.cached_result:
                    fixture.cached_result = (fixture.cached_result[0], None, None)
            return (yield)
        """,
    )
    run = project.write("test_it.py", "def test_it(hw_device): ...").pytest()
    assert run.outcomes == {"test_it[cpu]": "passed", "test_it[npu]": "error"}, run
    assert "hw_device was built for 'cpu'" in run.cases["test_it[npu]"].text


def test_repeated_options_add_up(project):
    project.write("test_it.py", "def test_it(hw_device): ...")
    run = project.pytest("--hw-expect", "musa>=2", "--hw-expect", "cpu")
    assert run.status == 1, run
    assert "promised musa>=2" in run.stdout, run
    run = project.pytest("--hw-backends=musa", "--hw-backends=cpu")
    assert run.outcomes == {"test_it[cpu]": "passed", "test_it[musa]": "skipped"}, run
    assert "promised musa" in project.hwmatrix("doctor", "--expect=musa", "--expect=cpu").stdout


def test_a_plain_test_meets_a_contract_for_the_cpu(project):
    assert project.write("test_it.py", "def test_it(): ...").pytest("--hw-expect=cpu").status == 0
    assert (
        project.write("test_it.py", "import pytest\ndef test_it(): pytest.skip()").pytest("--hw-expect=cpu").status == 1
    )


def test_a_run_of_the_last_failures_is_not_the_whole_suite(project):
    project.write("test_a.py", "def test_a(): assert 0").write("test_b.py", "def test_b(): ...")
    for complete in (True, False):  # the first run has no failures to go by
        project.pytest("--lf", "--hw-report=run.json")
        assert project.read_json("run.json")["complete"] == complete
    assert "--lf" in project.read_json("run.json")["incomplete_reason"]


@needs("torch", "pytest_rerunfailures")
def test_a_rerun_starts_without_the_first_trys_details(project):
    tests = """
import os
@pytest.mark.flaky(reruns=1)
@pytest.mark.requires_accelerator
def test_it():
    if not os.path.exists("tried"):
        open("tried", "w").close()
        kill_the_context()
"""
    project.write("test_it.py", DEAD_CONTEXT + tests).pytest("--hw-simulate=sim", "--hw-report=run.json")
    (result,) = project.read_json("run.json")["results"]
    assert result["outcome"] == "passed"
    assert result.get("context_lost") is None


@needs("pytest_rerunfailures")
def test_another_plugins_replacement_of_a_method_stays_for_the_rerun(project):
    project.write(
        "conftest.py",
        """
        def pytest_collection_modifyitems(items):
            for item in items:
                item.runtest = lambda: 1 / 0
        """,
    ).write("test_it.py", "def test_plain(): ...\ndef test_device(hw_device): ...")
    assert "2 failed, 2 rerun" in project.pytest("--reruns=1").stdout


@needs("torch")
def test_a_limit_that_was_caught_on_import_excuses_no_test(project):
    project.write(
        "test_it.py",
        """
        import contextlib, pytest, torch
        with contextlib.suppress(NotImplementedError):
            torch.eye(2).to_sparse().to("sim")
        def test_here(): assert 1 == 2
        @pytest.mark.hw_isolated
        def test_apart(): assert 1 == 2
        """,
    )
    assert list(project.pytest("--hw-simulate=sim").outcomes.values()) == ["failed"] * 2
