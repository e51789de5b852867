"""One suite of distributed tests with every kind of ending, on forks and on fresh interpreters."""

import re

import pytest

from harness import needs, posix_only

pytestmark = needs("torch")

SUITE = """
import os, signal, sys, time, unittest, warnings
import pytest, torch
import torch.distributed as dist

pytestmark = pytest.mark.hw_distributed(world_size=2)

def total(rank):
    value = torch.tensor([rank + 1.0])
    dist.all_reduce(value)
    return value.item()

@pytest.mark.parametrize("function", [lambda: 3], ids=["lambda"])
def test_passes(hw_rank, function, tmp_path, record_property):
    assert total(hw_rank.rank) == function()
    assert (hw_rank.device, hw_rank.collective, hw_rank.local_rank) == ("cpu", "gloo", hw_rank.rank)
    (hw_rank.shared_path / str(hw_rank.rank)).write_text(str(tmp_path))
    dist.barrier()
    assert len({path.read_text() for path in hw_rank.shared_path.iterdir()}) == 2
    print("hello from", hw_rank.rank)
    record_property("answer", 42)
    warnings.warn("careful", DeprecationWarning)

def test_assert(hw_rank):
    assert [1, hw_rank.rank] == [1, 0]  # the line at fault
    dist.barrier()

def test_exit(hw_rank):
    if hw_rank.rank:
        os._exit(0)
    dist.barrier()

def test_skip_on_all(hw_rank):
    pytest.skip("not today")

def test_seeds_differ(hw_rank):
    seeds = [None, None]
    dist.all_gather_object(seeds, torch.initial_seed())
    assert seeds[0] != seeds[1]

def test_exit_after_the_others(hw_rank):
    if hw_rank.rank:
        time.sleep(0.3)
        os._exit(0)

def test_sys_exit(hw_rank):
    if hw_rank.rank:
        sys.exit(0)
    dist.barrier()

def test_pytest_exit(hw_rank):
    pytest.exit("the data is gone")

def test_signal(hw_rank):
    if hw_rank.rank:
        os.kill(os.getpid(), signal.SIGSEGV)  # the line at fault
    dist.barrier()

@pytest.mark.hw_distributed(world_size=3, timeout=3)
def test_timeout(hw_rank):
    if hw_rank.rank == 1:
        time.sleep(600)  # the line at fault
    dist.barrier()

def test_skip_on_one(hw_rank):
    if hw_rank.rank:
        pytest.skip("only me")
    dist.barrier()

@pytest.mark.filterwarnings("error")
def test_warning(hw_rank):
    if hw_rank.rank:
        warnings.warn("now an error")

@pytest.mark.xfail(raises=ValueError, strict=True)
def test_xfail_on_one(hw_rank):
    if hw_rank.rank:
        raise ValueError

@pytest.mark.xfail(raises=ValueError)
def test_xfail_excuses_nothing_else(hw_rank):
    time.sleep(4.5 * hw_rank.rank)  # longer than ranks are waited for after a failure
    raise (KeyError if hw_rank.rank else ValueError)

@pytest.mark.xfail(strict=True)
def test_strict_xpass(): ...

@pytest.mark.xfail
def test_expected_crash(hw_rank):
    os.abort()

@pytest.fixture
def bad_setup(hw_rank):
    assert hw_rank.rank == 0

def test_setup_error(bad_setup): ...

@pytest.fixture
def bad_teardown(hw_rank):
    yield
    assert hw_rank.rank == 0

def test_teardown_error(bad_teardown): ...

@pytest.mark.skip(reason="its own")
def test_marked_skip(): ...

class Old(unittest.TestCase):
    def test_case(self):
        self.assertEqual(total(dist.get_rank()), 3)

    def test_subtest(self):
        with self.subTest(part=1):
            self.assertEqual(dist.get_rank(), 0)

def test_still_works(hw_rank):
    assert total(hw_rank.rank) == 3
"""
OUTCOMES = {
    "passed": ["passes[cpu-lambda]", "seeds_differ[cpu]", "case", "still_works[cpu]"],
    "skipped": ["skip_on_all[cpu]", "marked_skip[cpu]"],
    "xfailed": ["xfail_on_one[cpu]", "expected_crash[cpu]"],
    "error": ["setup_error[cpu]", "teardown_error[cpu]"],
    "failed": [
        *("assert[cpu]", "exit[cpu]", "exit_after_the_others[cpu]", "sys_exit[cpu]", "signal[cpu]", "timeout[cpu]"),
        *("skip_on_one[cpu]", "warning[cpu]", "xfail_excuses_nothing_else[cpu]", "strict_xpass[cpu]", "subtest"),
        "pytest_exit[cpu]",
    ],
}
EXPECTED = {f"test_{name}": outcome for outcome, names in OUTCOMES.items() for name in names}


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project().write("test_it.py", SUITE)
    run = project.pytest()
    assert project.survivors(timeout=0) == []
    return run


def test_outcomes(run):
    assert run.outcomes == EXPECTED, run


def test_fresh_interpreters_give_the_same_results(project):
    chosen = [
        "test_passes[cpu-lambda]",
        "test_assert[cpu]",
        "test_exit[cpu]",
        "test_skip_on_all[cpu]",
        "test_seeds_differ[cpu]",
    ]
    run = project.write("test_it.py", SUITE).pytest(
        "--hw-start-method=spawn", *(f"test_it.py::{name}" for name in chosen)
    )
    assert run.outcomes == {name: EXPECTED[name] for name in chosen}, run
    assert project.survivors(timeout=0) == []


@pytest.mark.parametrize("name", ["assert", "signal", "timeout"])
def test_the_report_leads_with_the_rank_at_fault_and_its_line(run, name):
    line = re.match(r"rank 1 \(cpu\) at \S+test_it\.py:(\d+): ", run.cases[f"test_{name}[cpu]"].text)
    assert SUITE.splitlines()[int(line[1]) - 1].endswith("# the line at fault")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("assert", "assert [1, 1] == [1, 0]"),
        ("exit", "exited with status 0"),
        ("sys_exit", "SystemExit"),
        pytest.param("signal", "killed by SIGSEGV", marks=posix_only),
        ("skip_on_one", "must skip on all of its ranks or on none"),
    ],
)
def test_a_waiting_rank_is_a_consequence_and_is_not_waited_for(run, name, words):
    case = run.cases[f"test_{name}[cpu]"]
    assert case.message.startswith("rank 1")
    assert words in case.message
    assert re.search(r"rank 0 \(cpu\).*\[a consequence of rank 1\]", case.text)
    assert "timed out" not in case.text


def test_the_reason_of_pytest_exit_is_shown(run):
    assert "Exit: the data is gone\n[rank 0] This ends only the rank." in run.stdout


def test_a_timeout_shows_every_ranks_stack(run):
    assert run.cases["test_timeout[cpu]"].text.count(", in test_timeout") == 3


def test_output_warnings_and_properties_come_through(run):
    case = run.cases["test_passes[cpu-lambda]"]
    assert "[rank 0] hello from 0\n[rank 1] hello from 1\n" in case.output
    assert case.properties == {"hw_backend": "cpu", "answer": "42"}
    assert run.stdout.count("DeprecationWarning: careful") == 1
    assert run.cases["test_skip_on_all[cpu]"].message == "not today"


def test_a_hook_that_raises_only_in_a_rank_is_shown_with_its_guard(project):
    run = (
        project.write(
            "conftest.py",
            """
        import os
        def pytest_sessionstart(): os.mkdir("only-once")
        """,
        )
        .write("test_it.py", "import pytest\n@pytest.mark.hw_distributed(2)\ndef test_it(): ...")
        .pytest()
    )
    shown = ["conftest.py", "FileExistsError", "pytest_sessionstart runs again", '"LOCAL_RANK" not in os.environ']
    assert run.status == 1, run
    assert [text for text in shown if text not in run.stdout] == [], run
