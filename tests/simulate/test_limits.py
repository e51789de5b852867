"""A limit of the simulation skips a test, and hides no failure. Each test's name ends with the outcome it must have."""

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

def test_limit_skipped(): meet_a_limit()
def test_caught_limit_skipped():
    with contextlib.suppress(Exception): meet_a_limit()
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


@pytest.fixture(params=["cuda", "sim", *variations("rocm")])
def simulate(request, project, machine):
    if request.param == "sim":
        return ["--hw-simulate=sim"]
    return [f"--hw-simulate={request.param}", f"--hw-cache-dir={machine.shim().parents[1]}"]


def test_types_and_raisers_tell_a_limit(project, simulate):
    project.write("test_it.py", SUITE).write("test_syntax.py", "CUDA_HOME = = 1")
    run = project.pytest(*simulate, "--hw-report=run.json", "--hw-on-untouched=fail", "--continue-on-collection-errors")
    assert run.cases.pop("test_syntax").outcome == "error"
    assert run.outcomes == {name: name.partition("[")[0].rpartition("_")[2] for name in run.outcomes}, run
    assert "Before this failure, the test caught a limit of the simulation: it lacks sparse" in run.stdout
    validate(report := project.read_json("run.json"), "run")
    results = {result["test"].partition("::")[2]: result for result in report["results"]}
    for name in ("test_after_a_caught_limit_failed", "test_caught_limit_skipped", "test_elsewhere_skipped"):
        assert results[name]["limits"] == ["sparse, nested or quantized tensors"]
    assert {result["category"] for name, result in results.items() if name.endswith("skipped")} == {"insufficient"}
    assert "limits" not in results["test_telemetry_passed"]


def test_a_run_that_limits_have_skipped_whole_is_not_green(project):
    run = project.write("test_it.py", SUITE).pytest("--hw-simulate=sim", "-k", "limit_skipped")
    assert (run.status, set(run.outcomes.values())) == (5, {"skipped"}), run
