"""A result names the accelerators that its test has used beside its own backend."""

from harness import needs, validate
from standins import nvidia

SUITE = """
import pytest, torch

@pytest.fixture(scope="module")
def built_once():
    return torch.ones(2, device="cuda")

def test_starts_nothing(hw_device):
    assert hw_device != "cpu" or not torch.cuda.is_initialized()

def test_library_picks(hw_device):
    torch.ones(2, device="cuda:1")

def test_wider_fixture(hw_device, built_once): ...

def test_plain():
    torch.ones(2, device="cuda")

@pytest.mark.hw_isolated
@pytest.mark.requires_backend("cpu")
def test_apart():
    torch.ones(2, device="cuda")
"""


@needs("torch")
def test_a_case_on_the_cpu_that_uses_an_accelerator_says_so(project, machine):
    gpus = nvidia.pcie(2)
    run = project.on(machine.nvml(gpus).cuda(gpus)).write("test_it.py", SUITE).pytest("--hw-report=run.json,run.html")
    assert run.status == 0, run
    report = project.read_json("run.json")
    validate(report, "run")
    found = {each["nodeid"].partition("::")[2]: each["also_used"] for each in report["results"] if "also_used" in each}
    assert found == {"test_library_picks[cpu]": ["cuda"], "test_plain": ["cuda"], "test_apart": ["cuda"]}
    assert "test_it.py::test_library_picks[cpu]: cuda" in run.stdout
    assert "on cpu, it also used cuda" in project.read("run.html")


@needs("torch")
def test_a_test_that_hides_torch_is_left_alone(project, npu):
    source = "import sys\ndef test_it(monkeypatch): monkeypatch.setitem(sys.modules, 'torch', None)"
    run = project.on(npu).write("test_it.py", source).pytest("--hw-report=run.json")
    assert run.status == 0, run
