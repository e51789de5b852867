"""Absent, broken or available, as a pure function of readings."""

import dataclasses

import pytest

from pytest_hwmatrix._model.inventory import Card, Device, Source
from pytest_hwmatrix._probe import host
from pytest_hwmatrix._probe.assemble import assemble
from pytest_hwmatrix._probe.readings import BackendReading, ManagedCard, ManagementReading, Readings
from pytest_hwmatrix._probe.survey import inventory_for
from pytest_hwmatrix._settings import Settings


def cuda(listed=4, counted=(), mask=None, state="ok", error=None, lost=(), mig=False):
    cards = tuple(
        ManagedCard(
            card=Card(vendor="nvidia", source="nvml", uuid=f"GPU-{n}a", mig=mig, problem="lost" if n in lost else None)
        )
        for n in range(listed)
    )
    devices = {index: Device(index=index, uuid=f"{card}a") for index, card in enumerate(counted)}
    readings = Readings(
        built_in="cuda",
        versions={"torch": "2.13.0"},
        nodes={"cuda": listed} if listed else {},
        masks={} if mask is None else {"CUDA_VISIBLE_DEVICES": mask},
        management={"nvml": ManagementReading(source=Source(state=state, detail=state), cards=cards)},
        backends={"cuda": BackendReading(count=len(devices), devices=devices, error=error)},
    )
    return assemble(readings).inventory.backend("cuda")


@pytest.mark.parametrize("mask", ["", "-1", "NoDevFiles"])
def test_cards_that_a_mask_hides_are_absent(mask):
    found = cuda(mask=mask)
    assert found.status == "absent"
    assert found.reason == f'4 NVIDIA GPUs are present, but masked by CUDA_VISIBLE_DEVICES="{mask}"'


@pytest.mark.parametrize("mask", ["4,5", "0,0", "all", "GPU-ff"])
def test_a_mask_that_names_no_card_is_a_fault(mask):
    found = cuda(mask=mask)
    assert found.status == "broken"
    assert "selects none of them" in found.reason


@pytest.mark.parametrize("mask", ["2,3", "GPU-2,GPU-3a"])
def test_only_visible_cards_count(mask):
    found = cuda(counted=(2, 3), mask=mask)
    assert [device.card for device in found.devices] == [2, 3]
    assert found.faulty == ()


def test_a_mig_slice_is_one_device_and_no_card_is_missed():
    found = cuda(counted=("slice",), mask="MIG-1234", mig=True)
    assert found.status == "available"
    assert len(found.devices) == 1
    assert found.faulty == ()


def test_cards_without_a_working_runtime_are_broken():
    found = cuda(error="Error 802: system not yet initialized")
    assert found.status == "broken"
    assert "4 NVIDIA GPUs are present, but CUDA does not start: Error 802" in found.reason


@pytest.mark.parametrize(
    ("state", "status"), [("mismatch", "broken"), ("failed", "broken"), ("missing", "absent"), ("no-driver", "absent")]
)
def test_without_cards_the_state_of_nvml_decides(state, status):
    assert cuda(listed=0, state=state).status == status


@pytest.mark.parametrize("lost", [(), (2,)])
def test_a_card_that_torch_does_not_count_is_faulty(lost):
    found = cuda(counted=(0, 1, 3), lost=lost)
    assert found.status == "available"
    assert [device.card for device in found.faulty] == [2]


def on_bus(vendor, count=2, driver="vendor"):
    cards = (Card(vendor=vendor, source="pci", kernel_driver=driver, pci_address=str(n)) for n in range(count))
    return {"pci_cards": tuple(cards)}


def nvml(count, state="ok"):
    cards = (Card(vendor="nvidia", source="nvml", uuid=f"GPU-{n}a", pci_address=str(n)) for n in range(count))
    managed = tuple(ManagedCard(card=card) for card in cards)
    return {"management": {"nvml": ManagementReading(source=Source(state=state), cards=managed)}}


def counts(backend, count=0, **fields):
    devices = {index: Device(index=index, uuid=f"{index}a") for index in range(count)}
    return {"backends": {backend: BackendReading(count=count, devices=devices, **fields)}}


def checked(*archs, built):
    """A CUDA build that has counted cards of these architectures. Those that it has no kernels for have failed."""
    devices = {
        index: Device(index=index, arch=arch, problem=None if f"sm_{arch.replace('.', '')}" in built else "no kernel")
        for index, arch in enumerate(archs)
    }
    return {"backends": {"cuda": BackendReading(count=len(archs), devices=devices)}, "torch_archs": built}


def driver(version, cuda):
    reading = dataclasses.replace(nvml(2)["management"]["nvml"], driver=version)
    return {"management": {"nvml": reading}, "built_in": "cuda", "versions": {"torch": "2.13.0", "cuda": cuda}}


NVIDIA = on_bus("nvidia") | {"nodes": {"cuda": 2}}
ASCEND = on_bus("huawei") | {"nodes": {"npu": 2}}
RADEON = on_bus("amd", 1) | {"nodes": {"rocm": 1}}
RAISES = {"import_error": "OSError: libascendcl.so"}
IN_RYZEN = {"own_graphics": frozenset({"0"})}
CONTAINER = {"in_container": True}
HOSTS_DEV = {"dev_filesystem": "devtmpfs"}
WITHHELD = on_bus("nvidia") | {"withheld": frozenset({"cuda"})}
CUDA_FINDS_NONE = counts("cuda")
#: name: (backend, readings, words of the reason)
NOT_OURS = {
    "no card, and an import that raises": ("npu", counts("npu", **RAISES), "no Huawei Ascend card was found"),
    "an empty mask": ("cuda", NVIDIA | nvml(2) | {"masks": {"CUDA_VISIBLE_DEVICES": ""}}, "masked"),
    "a mask of -1": ("cuda", NVIDIA | nvml(2) | {"masks": {"CUDA_VISIBLE_DEVICES": "-1"}}, "masked"),
    "integrated graphics": ("rocm", RADEON | IN_RYZEN, "CPU build"),
    "integrated graphics and a ROCm build": ("rocm", RADEON | IN_RYZEN | counts("rocm"), "own graphics"),
    "not handed over": ("npu", on_bus("huawei") | counts("npu"), "none was passed to this container"),
    "not handed over, so the import raises": ("npu", on_bus("huawei") | counts("npu", **RAISES), "none was passed"),
    "not handed over, and a CPU build": ("cuda", on_bus("nvidia") | CONTAINER, "none was passed"),
    "the host of a container uses nouveau": (
        "cuda",
        on_bus("nvidia", driver="nouveau") | CUDA_FINDS_NONE | CONTAINER,
        "none was passed",
    ),
    "vfio-pci": ("cuda", on_bus("nvidia", driver="vfio-pci") | CUDA_FINDS_NONE, "bound to vfio-pci"),
    "vfio-pci beside a node of the processor's": ("rocm", RADEON | on_bus("amd", 1, "vfio-pci"), "vfio-pci"),
    "a Slurm job without cards": ("cuda", WITHHELD | nvml(0) | CUDA_FINDS_NONE, "device rules"),
    "that, and a CPU build": ("cuda", WITHHELD | nvml(0), "device rules"),
    "that, on a node whose driver is half upgraded": ("cuda", WITHHELD | nvml(0, "mismatch"), "device rules"),
    "nouveau beside a working accelerator": (
        "cuda",
        on_bus("nvidia", driver="nouveau") | {"backends": counts("npu", 1)["backends"] | CUDA_FINDS_NONE["backends"]},
        "nouveau",
    ),
    "a CPU job in a container that has the host's /dev": (
        "npu",
        on_bus("huawei") | counts("npu") | CONTAINER | HOSTS_DEV | {"withheld": frozenset({"npu"})},
        "device rules",
    ),
    "beside a working accelerator": ("rocm", RADEON | counts("cuda", 1) | {"built_in": "cuda"}, "CUDA build"),
}
NEVER_SET_UP = {
    "a CPU build": ("cuda", NVIDIA | nvml(2), "CPU build"),
    "a CPU build under WSL": ("cuda", nvml(1) | {"on_wsl": True}, "CPU build"),
    "a CPU build and a Radeon card": ("rocm", RADEON, "CPU build"),
    "a CPU build and an Arc card": ("xpu", on_bus("intel", 1) | {"nodes": {"xpu": 1}}, "CPU build"),
    "a CPU build, and nouveau": ("cuda", on_bus("nvidia", driver="nouveau"), "CPU build"),
    "another vendor's build": ("rocm", RADEON | CUDA_FINDS_NONE | {"built_in": "cuda"}, "CUDA build"),
    "no torch": ("cuda", NVIDIA | nvml(2) | {"torch_installed": False}, "torch is not installed"),
    "no package": ("npu", ASCEND, "torch-npu is not installed"),
    "no kernel driver": ("npu", on_bus("huawei", driver=None) | counts("npu", **RAISES), "driver is not loaded"),
    "a driver that made no node": ("npu", on_bus("huawei") | counts("npu") | HOSTS_DEV, "has made no node"),
    "no driver": ("cuda", on_bus("nvidia", driver=None) | CUDA_FINDS_NONE, "driver is not loaded"),
    "nouveau": ("cuda", on_bus("nvidia", driver="nouveau") | CUDA_FINDS_NONE, "bound to nouveau"),
    "no library": ("cuda", NVIDIA | nvml(0, "missing") | CUDA_FINDS_NONE, "the driver's library is missing"),
    "an old driver": ("cuda", NVIDIA | driver("470.256.02", "13.0") | CUDA_FINDS_NONE, "470.256.02 is too old"),
    "an old card": ("cuda", checked("6.1", built=("sm_75",)), "no kernels for architecture 6.1"),
    "nodes of another group": (
        "cuda",
        NVIDIA | nvml(0, "failed") | CUDA_FINDS_NONE | {"forbidden": frozenset({"cuda"})},
        "may not open",
    ),
}
FAILED = {
    "CUDA does not start": ("cuda", NVIDIA | driver("580.65", "13.0") | CUDA_FINDS_NONE, "CUDA does not start"),
    "the driver lists none": ("cuda", NVIDIA | nvml(0) | CUDA_FINDS_NONE, "the driver lists none"),
    "driver and library differ": ("cuda", NVIDIA | nvml(0, "mismatch") | CUDA_FINDS_NONE, "NVML failed"),
    "a container has lost its devices": ("cuda", WITHHELD | nvml(0, "failed") | CUDA_FINDS_NONE, "lost access"),
    "that, of another vendor": (
        "npu",
        on_bus("huawei") | counts("npu") | CONTAINER | {"dev_filesystem": "tmpfs", "withheld": frozenset({"npu"})},
        "lost access",
    ),
    "the package counts none": ("npu", ASCEND | counts("npu"), "torch finds none"),
    "a bad mask": ("npu", ASCEND | counts("npu") | {"masks": {"ASCEND_RT_VISIBLE_DEVICES": "5"}}, "selects none"),
    "an import that raises": ("npu", ASCEND | counts("npu", **RAISES), "libascendcl.so"),
    "that, and no bus to look at": ("npu", counts("npu", **RAISES) | {"has_pci_bus": False}, "raised"),
    "that, of an unlisted vendor": ("acme", counts("acme", **RAISES), "raised"),
    "torch does not import": ("cuda", NVIDIA | nvml(2) | {"torch_failure": "no libcudnn"}, "no libcudnn"),
}
#: (cases, the status on a person's machine, the status in CI)
STATES = [(NOT_OURS, "absent", "absent"), (NEVER_SET_UP, "absent", "broken"), (FAILED, "broken", "broken")]
CI = {"CI": "true"}


def inventory_of(readings, environment=(), **options):
    survey = assemble(Readings(**{"versions": {"torch": "2.13.0"}, **readings}))
    return inventory_for(survey, Settings(**options), dict(environment))


@pytest.mark.parametrize(
    ("backend", "readings", "words", "at_home", "in_ci"),
    [pytest.param(*case, *statuses, id=name) for cases, *statuses in STATES for name, case in cases.items()],
)
def test_the_status_follows_from_the_state_of_the_hardware(backend, readings, words, at_home, in_ci):
    for environment, status in (({}, at_home), (CI, in_ci)):
        found = inventory_of(readings, environment).backend(backend)
        assert found.status == status, found.reason
        assert words in found.reason


CPU_BUILD = NVIDIA | nvml(2)


@pytest.mark.parametrize(
    ("readings", "environment", "options", "status"),
    [
        (CPU_BUILD, {"BUILD_NUMBER": "7"}, {}, "broken"),
        (CPU_BUILD, {"TF_BUILD": "True"}, {}, "broken"),
        (CPU_BUILD, {"__TOX_ENVIRONMENT_VARIABLE_ORIGINAL_CI": "true"}, {}, "broken"),
        (CPU_BUILD, {"CI": ""}, {}, "absent"),
        (CPU_BUILD, {"CI": "false"}, {}, "absent"),
        (CPU_BUILD, {"SLURM_JOB_GPUS": "0"}, {}, "broken"),
        (CPU_BUILD, {"SLURM_STEP_GPUS": "0,1"}, {}, "broken"),
        (CPU_BUILD, {"SLURM_JOB_ID": "1"}, {}, "absent"),
        (CPU_BUILD | {"masks": {"CUDA_VISIBLE_DEVICES": "0"}}, {}, {}, "absent"),
        (CPU_BUILD | CONTAINER, {}, {}, "broken"),
        (nvml(1) | CONTAINER | {"on_wsl": True}, {}, {}, "broken"),
        (WITHHELD | nvml(0, "failed") | CONTAINER, {}, {}, "broken"),
        (NVIDIA | nvml(0, "missing") | CONTAINER, {}, {}, "absent"),
        (CPU_BUILD | CONTAINER, CI, {"backends": ("cpu",)}, "absent"),
        (CPU_BUILD, CI, {"backends": ("cpu", "cuda")}, "broken"),
        (CPU_BUILD, {}, {"backends": ("cpu", "cuda")}, "absent"),
        (CPU_BUILD, CI, {"expect": "cpu"}, "absent"),
        (CPU_BUILD, CI, {"expect": "npu>=2,smoke"}, "absent"),
        (CPU_BUILD, CI, {"expect": "cuda==0"}, "absent"),
        (CPU_BUILD, CI, {"expect": "cpu,cuda"}, "broken"),
        (CPU_BUILD, CI, {"expect": "cpu,nvlink"}, "broken"),
        (CPU_BUILD, CI, {"expect": "smoke,package:triton"}, "broken"),
    ],
)
def test_where_hardware_was_meant_to_be_used(readings, environment, options, status):
    assert inventory_of(readings, environment, **options).backend("cuda").status == status


@pytest.mark.parametrize(("listed", "option"), [((), "cpu"), (("cuda",), "cpu"), (("cpu", "cuda", "npu"), "cpu,npu")])
def test_the_error_spells_the_option_that_accepts_it(listed, option):
    reason = inventory_of(CPU_BUILD | counts("cpu", 1), CI, backends=listed).backend("cuda").reason
    assert reason.endswith(f"Install a CUDA build of torch, or pass --hw-backends={option} to run without it")


def test_an_old_card_beside_a_working_one_is_faulty_only_in_ci():
    readings = checked("8.6", "6.1", built=("sm_86",))
    at_home = inventory_of(readings).backend("cuda")
    in_ci = inventory_of(readings, CI).backend("cuda")
    assert at_home.faulty == ()
    assert [device.index for device in at_home.unused] == [1]
    assert [device.index for device in in_ci.faulty] == [1]


def test_a_card_of_a_virtual_machine_is_not_lost():
    bus = (*on_bus("nvidia", 1)["pci_cards"], Card(vendor="nvidia", source="pci", kernel_driver="vfio-pci"))
    found = inventory_of(NVIDIA | nvml(1) | counts("cuda", 1) | {"pci_cards": bus}).backend("cuda")
    assert found.faulty == ()


@pytest.mark.parametrize(("nodes", "faulty"), [(2, 1), (1, 0)])
def test_a_card_that_has_a_node_and_that_the_driver_does_not_list_is_faulty(nodes, faulty):
    found = inventory_of(NVIDIA | nvml(1) | counts("cuda", 1) | {"nodes": {"cuda": nodes}}).backend("cuda")
    assert len(found.devices) == 1
    assert len(found.faulty) == faulty


@pytest.mark.parametrize(("manager", "is_container"), [("wsl", False), ("lxc", True)])
def test_wsl_is_no_container_although_systemd_says_so(tmp_path, monkeypatch, manager, is_container):
    monkeypatch.setenv("HWMATRIX_SYSTEM_ROOT", str(tmp_path))
    monkeypatch.delenv("KUBERNETES_PORT", raising=False)
    (tmp_path / "run/systemd").mkdir(parents=True)
    (tmp_path / "run/systemd/container").write_text(f"{manager}\n")
    assert host.is_container() == is_container
