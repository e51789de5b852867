import pytest

from harness import needs

pytestmark = needs("torch")

FAULTS = """
import os, unittest, pytest, torch
from pytest_hwmatrix import current_device
from standins.async_errors import poison

pytestmark = pytest.mark.requires_accelerator

@pytest.fixture(scope="session")
def model(hw_device):
    yield torch.nn.Linear(2, 2).to(hw_device)
    torch.sim.synchronize()

def in_first_process():
    return os.environ["FIRST"] == str(os.getpid())

def test_1_passing_error(hw_device): poison(1)
def test_2_same_process(model): assert in_first_process()
def test_3_kills_the_context(model): poison(10**6)
def test_4_passes(model): torch.sim.synchronize(); assert not in_first_process()
def test_5_fails(model): assert 1 == 2
def test_6_kills_it_again(model): poison(10**6)

class Old(unittest.TestCase):
    def test_7_passes(self): torch.sim.synchronize(current_device())
"""
MEMORY = """
import weakref, pytest, torch

pytestmark = pytest.mark.requires_accelerator
kept, references = [], []

@pytest.fixture(scope="module")
def weights(hw_device): return torch.ones(5000, device=hw_device)

@pytest.fixture
def batch(hw_device): return torch.ones(1000, device=hw_device)

def test_tidy(weights, batch, hw_device):
    cycle = [torch.ones(100_000, device=hw_device)]
    cycle.append(cycle)

def inner(device):
    big = torch.ones(50_000, device=device)
    references.append(weakref.ref(big))
    raise KeyError("inner")

def test_fails(hw_device):
    try:
        inner(hw_device)
    except KeyError as error:
        raise ValueError("outer") from error

def test_freed(hw_device): assert references[0]() is None
def test_leaks(hw_device, weights): kept.append(torch.ones(250, device=hw_device))
"""


def test_a_fault_is_blamed_once_and_the_rest_get_their_true_results(project):
    project.write("conftest.py", "import os; os.environ.setdefault('FIRST', str(os.getpid()))").write(
        "test_it.py", FAULTS
    )
    run = project.pytest("--hw-simulate=sim")
    assert list(run.outcomes.values()) == ["failed", "passed", "failed", "passed", "failed", "failed", "passed"], run
    assert "device-side assert" in run.cases["test_3_kills_the_context[sim]"].message
    assert run.cases["test_5_fails[sim]"].message == "assert 1 == 2"
    assert "test_3_kills_the_context[sim]; later sim tests ran in a fresh process" in run.stdout
    assert project.survivors(timeout=0) == []


def test_peaks_leaks_and_tracebacks(project):
    run = project.write("test_it.py", MEMORY).pytest("--hw-simulate=sim", "--hw-report=run.json", "--showlocals")
    assert list(run.outcomes.values()) == ["passed", "failed", "passed", "passed"], run
    results = project.read_json("run.json")["results"]
    assert results[0]["peak_memory_bytes"] == 4 * 106_000
    assert [result.get("leaked_bytes") for result in results] == [None, None, None, 1000]
    assert "1.0 kB  test_it.py::test_leaks[sim]" in run.stdout


def test_pdb_still_sees_the_variables(project):
    project.write("test_it.py", "def test_it(hw_device):\n    secret = 6 * 7\n    assert False")
    assert "seen 42" in project.python(*project.pytest_command("--pdb"), stdin="print('seen', secret)\nc\n").stdout


@pytest.fixture(scope="module")
def numerics(new_project):
    project = (
        new_project()
        .write("pytest.ini", "[pytest]\nhw_tolerances =\n    sim float32 atol=0.1\n")
        .write(
            "test_it.py",
            """
        import pytest, torch
        @pytest.mark.hw_dtypes("float32", "float64")
        def test_close(hw_device, hw_dtype, hw_assert_close):
            expected = torch.ones(2, dtype=hw_dtype)
            hw_assert_close({"out": [expected.to(hw_device) + 0.05]}, {"out": [expected]})
        def test_far(hw_device, hw_assert_close):
            hw_assert_close(torch.ones(2, device=hw_device), torch.zeros(2))
        def test_own_tolerance(hw_device, hw_assert_close):
            hw_assert_close(torch.ones(2, device=hw_device), torch.zeros(2), rtol=0, atol=1)
        def test_default_dtype(hw_dtype): assert hw_dtype is torch.float32
        def test_expected(hw_device, hw_expected):
            assert hw_expected({"sim": "sim:0", "default": "cpu"}) == hw_device
        def test_no_entry(hw_expected): hw_expected({"cuda": 1})
        """,
        )
    )
    return project.pytest("--hw-simulate=sim")


def test_tolerances_apply_by_backend_and_dtype(numerics):
    assert [name for name, outcome in numerics.outcomes.items() if outcome == "failed"] == [
        *("test_close[cpu-float32]", "test_close[cpu-float64]", "test_far[cpu]", "test_no_entry"),
        *("test_close[sim-float64]", "test_far[sim]"),
    ], numerics


def test_a_failure_says_where_its_tolerance_came_from(numerics):
    cases = numerics.cases
    assert (
        "On backend sim, in float64, at ['out'][0], with the tolerance from torch's defaults"
        in cases["test_close[sim-float64]"].text
    )
    assert "from the hw_tolerances line 'sim float32 atol=0.1'" in cases["test_far[sim]"].text
    assert "hw_expected needs an entry for sim; found only 'cuda'" in cases["test_no_entry"].message


@needs("pytest_rerunfailures")
def test_a_rerun_after_a_dead_context_is_in_the_fresh_process(project):
    project.write("conftest.py", "import os; os.environ.setdefault('FIRST', str(os.getpid()))")
    flaky = "@pytest.mark.flaky(reruns=1)\ndef test_it(hw_device): in_first_process() and poison(10**6)"
    run = project.write("test_it.py", FAULTS.partition("def test_1")[0] + flaky).pytest("--hw-simulate=sim")
    assert "1 passed, 1 rerun" in run.stdout, run
