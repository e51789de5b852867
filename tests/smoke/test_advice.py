"""From what CUDA and NCCL say to what to do about it."""

import dataclasses

import pytest

from inventories import broken, real, with_device
from pytest_hwmatrix._doctor.checks import CHECKS
from pytest_hwmatrix._doctor.model import Observations
from pytest_hwmatrix._model.inventory import Source
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._process.environment import rank_variables
from pytest_hwmatrix._report.hardware import header_lines
from pytest_hwmatrix._select.verdict import judge
from pytest_hwmatrix._smoke.outcome import SmokeRank
from pytest_hwmatrix._smoke.trial_ranks import Trial, TrialResult
from pytest_hwmatrix._smoke.trials import conclude

H100, T4 = real("h100x8"), real("t4")
SEGMENT = "misc/shmutils.cc:129 NCCL WARN Error while {} shared memory segment /dev/shm/nccl-x (size 9), error: {}"
PEERS = "{}:1 NCCL WARN Cuda failure 217 'peer access is not supported between these two devices'"
NO_PEER_QUERY = (
    "misc/nvmlwrap.cc:1 NCCL WARN nvmlDeviceGetP2PStatus(0,0,NVML_P2P_CAPS_INDEX_READ) failed: Not Supported"
)


def failed_smoke(line, inventory=H100, size=2):
    ranks = [
        SmokeRank(rank=rank, device="cuda:0", phase="rendezvous", ending="raised", problem="raised NCCL error")
        for rank in range(size)
    ]
    return conclude(Trial(inventory, "cuda", 9), TrialResult(tuple(ranks), f"host:1:2 [0] {line}\n"))


def check(name, inventory, **seen):
    return CHECKS[name](Observations(inventory=inventory, **seen))


@pytest.mark.parametrize(
    ("line", "wanted", "unwanted"),
    [
        (SEGMENT.format("creating", "No space left on device (28)"), "--shm-size", "CUMEM"),
        (SEGMENT.format("creating", "Permission denied (13)"), "writable", "--shm-size"),
        (SEGMENT.format("creating", "Too many open files (24)"), "ulimit -n", "--shm-size"),
        (SEGMENT.format("attaching to", "No such file or directory (2)"), "NCCL_CUMEM_HOST_ENABLE=0", "--shm-size"),
        (PEERS.format("transport/p2p.cc"), "NCCL_P2P_DISABLE=1", "CUMEM"),
        (PEERS.format("transport/shm.cc"), "NCCL_CUMEM_HOST_ENABLE=0", "SYS_NICE"),
        ("transport/nvls.cc:254 NCCL WARN Cuda failure 1 'invalid argument'", "NCCL_NVLS_ENABLE=0", "kernel log"),
        ("enqueue.cc:254 NCCL WARN Cuda failure 1 'invalid argument'", "kernel log", "NVLS"),
    ],
)
def test_one_message_is_told_apart_by_its_errno_and_its_file(line, wanted, unwanted):
    run = failed_smoke(line)
    assert wanted in run.remedy, run.remedy
    assert unwanted not in run.remedy, run.remedy
    assert f"({line.partition(':')[0]})" in run.reason


def test_the_doctor_does_not_send_you_to_the_doctor():
    run = failed_smoke("init.cc:1 NCCL WARN something new")
    assert "doctor" in run.remedy
    assert "doctor" not in check("collectives.smoke", H100, smoke_runs=(run,)).remedy


def test_a_lone_gpu_without_a_peer_query_needs_no_nccl():
    lone = failed_smoke(NO_PEER_QUERY, T4, size=1)
    assert check("collectives.smoke", T4, smoke_runs=(lone,)).status == "not-applicable"
    assert failed_smoke(NO_PEER_QUERY).status == "failed"


def test_error_999_under_wsl_is_not_blamed_on_the_cards(tmp_path, monkeypatch):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/dxg").touch()
    monkeypatch.setenv("HWMATRIX_SYSTEM_ROOT", str(tmp_path))
    assert "Windows driver" in failed_smoke("include/alloc.h:1 NCCL WARN Cuda failure 999 'unknown error'").remedy
    without_nvml = dataclasses.replace(T4, sources={"nvml": Source(state="failed", detail="Unknown Error")})
    finding = check("software.driver-library", without_nvml, on_wsl=True)
    assert finding.status == "warning"
    assert "Windows driver" in finding.remedy
    assert check("software.driver-library", broken(without_nvml, "cuda")).status == "failed"


def test_an_unknown_error_after_a_suspend_points_to_the_uvm_module():
    inventory = broken(T4, "cuda", "1 NVIDIA GPU is present, but CUDA does not start: CUDA unknown error - this may be")
    remedy = check("software.backends", inventory).remedy
    assert "modprobe nvidia_uvm" in remedy
    assert "/dev/nvidia-uvm" in remedy
    assert "reinstall" not in remedy


def test_a_test_that_needs_a_busy_card_is_an_error_that_says_so():
    inventory = with_device(H100, "cuda", 0, problem="CUDA error: out of memory", busy=True)
    verdict = judge(Needs(min_gpus=8), "cuda", inventory)
    assert verdict.category == "broken"
    assert "cuda:0 is busy" in verdict.reason


@pytest.mark.parametrize(("version", "is_old"), [("2.7.1+cu126", True), ("2.8.0a0+git1", False), ("2.10.0", False)])
def test_an_old_torch_gets_a_warning_in_the_header_and_from_the_doctor(version, is_old):
    inventory = dataclasses.replace(T4, versions={"torch": version})
    assert any("older than 2.8" in line for line in header_lines(inventory)) == is_old
    assert check("software.torch", inventory).status == ("warning" if is_old else "ok")


def test_loopback_is_used_only_where_the_user_has_chosen_no_interface(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth7")
    assert [name for name in rank_variables(0, 2, 1) if "IFNAME" in name] == ["NCCL_SOCKET_IFNAME"]
    (tmp_path / "nccl.conf").write_text("NCCL_SOCKET_IFNAME = eth7\n")
    assert [name for name in rank_variables(0, 2, 1) if "IFNAME" in name] == []
