"""Hardware that this process was given and can't use is an error, with no option and whatever the cache says."""

from harness import needs
from standins import nvidia

pytestmark = needs("torch")

SUITE = """
import pytest, torch

@pytest.mark.requires_backend("cuda")
def test_falls_back():
    assert torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu").sum() == 1

@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("device", ["cuda"])
def test_adopted(device):
    torch.ones(1, device=device)

def test_bare(hw_device):
    torch.ones(1, device=hw_device)
"""
ON_CUDA = ("test_falls_back", "test_adopted[cuda]", "test_bare[cuda]")
ADOPT = "--hw-device-param=device"


def outcomes(on_cuda):
    return dict.fromkeys(ON_CUDA, on_cuda) | {"test_bare[cpu]": "passed"}


def test_a_gpu_runner_with_a_cpu_build_is_red_unless_its_cards_are_left_out(project, machine):
    project.on(machine.nvml(nvidia.pcie(2))).write("test_it.py", SUITE)
    run = project.pytest(ADOPT)
    assert (run.status, run.outcomes) == (1, outcomes("error")), run
    assert "this torch is a CPU build" in run.cases["test_adopted[cuda]"].message
    assert "--hw-backends" in run.cases["test_bare[cuda]"].message
    assert project.pytest(ADOPT, "--hw-backends=cpu").status == 0
    assert project.pytest(ADOPT, CUDA_VISIBLE_DEVICES="").status == 0


def test_cuda_that_stops_starting_is_not_hidden_by_the_cache(project, machine):
    gpus, dead = nvidia.pcie(1), machine.folder / "dead"
    project.on(machine.nvml(gpus).cuda(gpus, dead_if=str(dead))).write("test_it.py", SUITE)
    project.write("test_isolated.py", SUITE.replace("def test_falls_back", "@pytest.mark.hw_isolated\ndef test_apart"))
    assert project.pytest("test_it.py", ADOPT).outcomes == outcomes("passed")
    (cached,) = (machine.folder / "cache").glob("inventory-*.json")
    healthy = cached.read_bytes()
    dead.touch()

    def run_on_the_stale_cache(*arguments):
        cached.write_bytes(healthy)
        run = project.pytest(ADOPT, *arguments)
        assert not cached.exists(), run
        return run

    run = run_on_the_stale_cache("test_it.py", "--hw-report=run.json")
    assert (run.status, run.outcomes) == (1, outcomes("error")), run
    assert "CUDA unknown error" in run.cases["test_falls_back"].message
    assert project.read_json("run.json")["inventory"]["backends"]["cuda"]["status"] == "broken"
    assert run_on_the_stale_cache("test_it.py::test_adopted").outcomes == {"test_adopted[cuda]": "error"}
    assert run_on_the_stale_cache("test_isolated.py::test_apart").outcomes == {"test_apart": "error"}
    assert run_on_the_stale_cache("test_it.py", "--hw-on-broken=skip").outcomes == outcomes("skipped")


def test_a_warm_run_starts_a_probe_only_for_a_doubt(project, machine):
    gpus = nvidia.pcie(1)
    project.on(machine.nvml(gpus).cuda(gpus)).write("test_it.py", SUITE)
    assert project.pytest(ADOPT).status == 0
    contexts = machine.folder / "cards"

    def processes_on_the_card(*arguments):
        for path in contexts.iterdir():
            path.unlink()
        assert project.pytest(*arguments).status == 0
        return len(list(contexts.iterdir()))

    idle = "import pytest, torch\npytestmark = pytest.mark.requires_accelerator\ndef test_a(): ...\ndef test_b(): ..."
    project.write("test_idle.py", idle)
    assert processes_on_the_card(ADOPT, "test_it.py", "test_idle.py") == 1
    assert processes_on_the_card("test_idle.py") == 1  # the probe's, once


def test_nvlink_that_goes_down_is_an_error(project, machine):
    gpus = nvidia.direct(2, {(0, 1): 4})
    project.on(machine.nvml(gpus).cuda(gpus))
    project.write("test_it.py", "import pytest\n@pytest.mark.requires_nvlink\ndef test_it(): ...")
    assert project.pytest().outcomes == {"test_it": "passed"}
    (machine.folder / "nvml.txt").write_text(nvidia.nvml_table(nvidia.pcie(2)))
    run = project.pytest()
    assert (run.outcomes, "are down now" in run.output) == ({"test_it": "error"}, True), run


def test_only_a_refusal_of_a_dtype_is_a_skip(project, machine):
    gpus, faults = nvidia.pcie(4), ["no kernel image", "wrong", "out of memory", "refusal"]
    project.on(machine.nvml(gpus).cuda(gpus, bfloat16_faults=faults))
    found = project.hwmatrix("show", "--json").json["backends"]["cuda"]
    assert [(device["index"], device["busy"]) for device in found["faulty"]] == [(0, False), (1, False), (2, True)]
    assert [device["dtypes"]["bfloat16"] for device in found["devices"]] == ["unsupported"]
    assert list((machine.folder / "cache").glob("inventory-*")) == []


@needs("xdist")
def test_workers_with_masks_of_their_own_each_detect_their_cards(project, machine):
    gpus = nvidia.pcie(2)
    gpus[1].name = "Tesla T4"
    source = """
        import os, torch
        def test_it(hw_device, hw_inventory):
            assert [each.name for each in hw_inventory.backends["cuda"].devices] == [torch.cuda.get_device_name()]
        """
    project.on(machine.nvml(gpus).cuda(gpus)).write("test_it.py", source)
    workers = [f"--tx=popen//env:CUDA_VISIBLE_DEVICES={card}" for card in range(2)]
    run = project.pytest("--dist=each", *workers, "--hw-backends=cuda", "--hw-report=run.json")
    assert (run.status, "2 passed" in run.stdout) == (0, True), run
