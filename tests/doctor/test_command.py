"""`hwmatrix doctor` through the stand-in NVML and sysfs, with real ranks and the real libraries."""

from harness import needs
from standins import nvidia

pytestmark = needs("torch", "accelerate", "transformers")


def alarms(run):
    return {check["id"]: check for check in run.json["checks"] if check["status"] in ("warning", "failed")}


def test_a_cpu_machine_is_healthy_and_its_output_can_be_pasted(project, machine):
    machine.package("torch_xla", "open('imported', 'w')", autoload=True)
    run = project.on(machine).hwmatrix("doctor", "--expect=cpu,smoke", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert run.status == 0, run
    assert run.stderr == "", run
    assert "0 warning, 0 failed" in run.stdout
    assert "accelerate would train on cpu; transformers would train on cpu" in run.stdout
    assert "\x1b" not in run.stdout
    assert not (project.folder / "imported").exists()


def test_a_gpu_machine_with_many_faults(project, machine):
    gpus = nvidia.switched(3)
    gpus[0].answers |= {"CurrPcieLinkWidth": (0, 4), "ComputeMode": (0, 3)}
    gpus[1].answers |= {"EccErrors": (0, 2), "Fabric": (0, 1)}
    gpus[2].ports[3] = None
    machine.nvml(gpus).cards("cuda", 1, nodes=0)
    (machine.root / ".dockerenv").touch()
    (machine.root / "etc").mkdir()
    (machine.root / "etc/nccl.conf").write_text("NCCL_SHM_DISABLE = 1\n")
    run = project.on(machine).hwmatrix("doctor", "--json", HWMATRIX_EXPECT="cuda>=4")
    found = alarms(run)
    assert run.status == 1
    assert set(found) == {
        *("visibility.counts", "visibility.container", "software.package", "cards.compute-mode", "cards.memory-errors"),
        *("wiring.link-count", "wiring.fabric", "wiring.pcie-width", "collectives.settings", "contract"),
    }
    assert found["visibility.counts"]["found"].startswith("cuda: PCI bus 4, driver 3, after masks 3, torch 0")
    assert found["software.package"]["remedy"].startswith("Install a CUDA build of torch")


def test_a_backend_that_the_libraries_pass_over_and_a_failing_collective(project, machine):
    machine.vendor("gcu").patch_torch("bad_collectives", "install", operation="broadcast", fault="corrupt")
    found = alarms(project.on(machine).hwmatrix("doctor", "--json", ACCELERATE_USE_CPU="true"))
    assert "accelerate would train on cpu, though the best working device is gcu:0" in found["choice.training"]["found"]
    assert "rank 1 (cpu) got wrong data" in found["collectives.smoke"]["found"]
