"""A limit of the simulation skips a test, and hides no failure. Each test's name ends with the outcome it must have."""

import re

import pytest

from harness import needs, validate, variations

pytestmark = needs("torch")

SUITE = """
import contextlib, ctypes, pytest, torch

pytestmark = pytest.mark.requires_accelerator
device = torch.accelerator.current_accelerator()
api = torch.get_device_module(device)

def meet_a_limit():
    torch.ones(2, device=device).to_sparse()

@pytest.mark.parametrize("error", [
    RuntimeError("fused_softmax is only supported on CUDA tensors"),
    RuntimeError("Device cpu not supported"),
    RuntimeError("needs a nap; the simulation lacks it"),
    OSError("CUDA_HOME environment variable is not set"),
    KeyError("kernel not found: gaussian"),
])
def test_own_words_failed(error): raise error
def test_mistake_on_the_cpu_failed(): torch.ones(10**6, 1) + torch.ones(1, 10**6)
def test_mistake_on_the_device_failed(): torch.ones(10**6, 1, device=device) + torch.ones(1, 10**6, device=device)
def test_misspelt_import_failed(): import triton_utilz
def test_misspelt_function_failed(): api.synchronise()
def test_own_library_failed(): ctypes.CDLL("libcustom_ops.so")
def test_explicit_failed(): pytest.fail("the wheel lacks libcudart.so")

def test_after_a_caught_limit_failed():
    with contextlib.suppress(Exception): meet_a_limit()
    torch.ones(2, device=device) + torch.ones(2)

def test_while_handling_a_limit_failed():
    try: meet_a_limit()
    except Exception: assert 1 == 2

def test_before_a_limit_in_finally_failed():
    try: torch.ones(2, device=device) + torch.ones(2)
    finally: meet_a_limit()

if device.type != "cuda":
    def test_hard_coded_device_failed(): torch.cuda.set_device(0)
    def test_hard_coded_statistics_failed(): torch.cuda.reset_peak_memory_stats(0)
    def test_hard_coded_event_failed(): torch.cuda.Event(enable_timing=True).record()
def test_hard_coded_xpu_failed(): torch.xpu.Event()

@pytest.fixture(scope="module")
def fallback():
    with contextlib.suppress(Exception): meet_a_limit()
@pytest.mark.parametrize("turn", [1, 2])
def test_fixture_caught_a_limit_skipped(fallback, turn): torch.ones(1, device=device)
def test_asks_for_that_fixture_late_skipped(request): request.getfixturevalue("fallback"); torch.ones(1, device=device)
class TestOverride:
    @pytest.fixture
    def fallback(self, fallback): pass
    def test_extends_that_fixture_skipped(self, fallback): torch.ones(1, device=device)
class TestReplacement:
    @pytest.fixture
    def fallback(self): pass
    def test_replaces_that_fixture_passed(self, fallback): torch.ones(1, device=device)

def test_limit_skipped(): meet_a_limit()
def test_caught_limit_skipped():
    with contextlib.suppress(Exception): meet_a_limit()
if hasattr(pytest, "Subtests"):
    def test_caught_before_subtests_skipped(subtests):
        with contextlib.suppress(Exception): meet_a_limit()
        for turn in range(2):
            with subtests.test(turn=turn): pass
def test_wrapped_limit_skipped():
    try: meet_a_limit()
    except Exception as error: raise KeyError("no kernel") from error
def test_unexpected_message_skipped():
    with pytest.raises(RuntimeError, match="must be 2-D"): meet_a_limit()
def test_missing_function_skipped(): api.memory_snapshot()
@pytest.mark.hw_isolated
def test_elsewhere_skipped(): meet_a_limit()
def test_telemetry_passed(): assert api.utilization() == 0 * torch.ones(1, device=device).item()

def test_resets_its_statistics_passed():
    torch.ones(1, device=device)
    api.reset_accumulated_memory_stats()
def test_allocates_passed(): torch.ones(1, device=device)
def test_only_resets_the_statistics_failed(): api.reset_accumulated_memory_stats()
def test_mocks_a_failing_synchronize_passed(monkeypatch):
    torch.ones(1, device=device)
    monkeypatch.setattr(api, "synchronize", lambda *arguments: 1 / 0)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda *arguments: 1 / 0)
"""
CHILD_ON_IMPORT = """
import subprocess, sys
code = "from pytest_hwmatrix._simulate.limits import lacking; lacking('a nap')()"
subprocess.run([sys.executable, "-c", code], check=True)
"""


PARAMETERS = {
    "test_own_words_failed": [f"error{number}" for number in range(5)],
    "test_fixture_caught_a_limit_skipped": ["1", "2"],
}
ONLY_WITHOUT_CUDA = (
    "test_hard_coded_device_failed",
    "test_hard_coded_statistics_failed",
    "test_hard_coded_event_failed",
)


def expected_outcomes(*, has_cuda):
    """Return each case's outcome by the suite's source, so that a case that does not run is missed."""
    expected = {}
    for name in re.findall(r"def (test_\w+)", SUITE):
        if has_cuda and name in ONLY_WITHOUT_CUDA:
            continue
        if "subtests" in name and not hasattr(pytest, "Subtests"):
            continue
        cases = [f"{name}[{parameter}]" for parameter in PARAMETERS.get(name, ())] or [name]
        expected |= dict.fromkeys(cases, name.rpartition("_")[2])
    return expected


@pytest.fixture(params=["cuda", "sim", *variations("rocm")])
def simulate(request, project, machine):
    if request.param == "sim":
        return ["--hw-simulate=sim"]
    return [f"--hw-simulate={request.param}", f"--hw-cache-dir={machine.shim().parents[1]}"]


def test_types_and_raisers_tell_a_limit(project, simulate):
    project.write("test_it.py", SUITE).write("test_syntax.py", "CUDA_HOME = = 1")
    project.write("test_child_on_import.py", CHILD_ON_IMPORT)
    run = project.pytest(*simulate, "--hw-report=run.json", "--hw-on-untouched=fail", "--continue-on-collection-errors")
    assert run.cases.pop("test_syntax").outcome == "error"
    assert run.cases.pop("test_child_on_import").outcome == "skipped"
    assert run.outcomes == expected_outcomes(has_cuda="--hw-simulate=sim" not in simulate), run
    assert "Before this failure, the test caught a limit of the simulation: it lacks sparse" in run.stdout
    report = project.read_json("run.json")
    validate(report, "run")
    results = {result["test"].partition("::")[2]: result for result in report["results"]}
    for name in ("test_after_a_caught_limit_failed", "test_caught_limit_skipped", "test_elsewhere_skipped"):
        assert results[name]["limits"] == ["sparse, nested or quantized tensors"]
    if hasattr(pytest, "Subtests"):
        assert results["test_caught_before_subtests_skipped"]["outcome"] == "skipped"
    assert {result["category"] for name, result in results.items() if name.endswith("skipped")} == {"insufficient"}
    assert "limits" not in results["test_telemetry_passed"]


def test_a_run_that_limits_have_skipped_whole_is_not_green(project):
    run = project.write("test_it.py", SUITE).pytest("--hw-simulate=sim", "-k", "limit_skipped")
    assert run.status == 5, run
    assert run.outcomes == {name: "skipped" for name in expected_outcomes(has_cuda=False) if "limit_skipped" in name}, (
        run
    )
