"""What keeps the package easy to follow and to extend. import-linter holds its layers."""

import shutil

import pytest

from harness import REPOSITORY, needs

PACKAGE = REPOSITORY / "pytest_hwmatrix"
ROW = """
        BackendSpec(
            "zpu", "Zephyr card", None, "torch-zpu", module="torch_zpu", vendor="zephyr", masks=("ZPU_CARDS",),
            nodes=("zephyr[0-9]*",), pci_ids="abcd 0001", prefixes=("ZEPHYR_",),
        ),
"""
CLASS = """
class Zephyr(Vendor):
    backend = "zpu"
    machines = {"zephyrx4": Machine("4 Zephyr cards", 4, "Z1", 16, "z1")}

    def facts(self, torch, index):
        return {"arch": lambda: "z1"}
"""


@needs("torch")
def test_a_new_vendor_is_a_row_and_a_class(project, machine):
    package = shutil.copytree(PACKAGE, machine.site / PACKAGE.name)
    table = package / "_model/backends.py"
    table.write_text(table.read_text().replace("    for spec in (\n", f"    for spec in ({ROW}", 1))
    vendors = package / "_vendors/others.py"
    vendors.write_text(vendors.read_text() + CLASS)
    for number in range(2):
        machine.pci(("abcd", "0001", "120000"))
        (machine.root / f"dev/zephyr{number}").touch()
    project.on(machine).write(
        "test_it.py",
        "import pytest\n@pytest.mark.requires_arch(zpu='z*')\n@pytest.mark.min_gpus(3)\ndef test_it(): ...",
    )

    def show(**variables):
        return project.hwmatrix("show", "--json", **variables).json["backends"]["zpu"]

    assert show(CI="true")["reason"].startswith("2 Zephyr cards are present, but torch-zpu is not installed. Install")
    assert "Install torch-zpu" in project.hwmatrix("doctor").stdout
    assert project.pytest("--hw-plan=zephyrx4").row("zpu") == [1, 0, 0]

    machine.vendor("zpu", mask="ZPU_CARDS")
    assert [device["arch"] for device in show()["devices"]] == ["z1", "z1"]
    assert len(show(ZPU_CARDS="1")["devices"]) == 1
    assert 'ZPU_CARDS="1"' in project.pytest("--hw-expect=zpu>=2", ZPU_CARDS="1").stdout
    cached = set((machine.folder / "cache").glob("*.json"))
    show(ZEPHYR_MODE="fast")
    assert len(set((machine.folder / "cache").glob("*.json")) - cached) == 1


@needs("torch", "accelerate", "xdist")
@pytest.mark.parametrize(
    ("removal", "name", "package"),
    [
        ("import torch; del torch._C._set_fp32_precision_setter", "_set_fp32_precision_setter", "torch"),
        ("import accelerate; del accelerate.state.GradientState._shared_state", "_shared_state", "accelerate"),
        (
            "def pytest_sessionstart(session): getattr(session.config, 'workerinput', {}).pop('workercount', 0)",
            "workercount",
            "pytest-xdist",
        ),
    ],
    ids=["torch", "accelerate", "xdist"],
)
def test_a_private_name_that_is_gone_is_named(project, removal, name, package):
    project.write("conftest.py", removal).write(
        "test_it.py", "import pytest\n@pytest.mark.hw_isolated\ndef test_it(): ..."
    )
    run = project.pytest(*(["-n1"] if "xdist" in package else []))
    assert run.status != 0
    assert any(name in line and f", and {package} " in line for line in run.output.splitlines()), run
