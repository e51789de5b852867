"""Every example, run as its reader would run it. The commands in the README are run by docs/test_walkthroughs.py."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from harness import REPOSITORY, needs
from standins import nvidia

STRICT = ["--strict-markers", "--strict-config", "-W", "error"]


def example(project, name):
    shutil.copytree(REPOSITORY / "conftest_examples" / name, project.folder, dirs_exist_ok=True)
    return project


@needs("torch")
def test_on_npu_the_quickstart_passes_and_every_planted_bug_is_caught_at_its_line(project):
    run = example(example(project, "simulate"), "quickstart").pytest(*STRICT, "--hw-simulate=npu:2")
    assert run.row("cpu (simulated)")[:2] == [6, 0], run
    assert run.row("npu (simulated)")[:2] == [4, 4], run
    assert all("test_planted_bugs.py:" in case.text for case in run.cases.values() if case.outcome == "failed")
    assert ">       return super().forward(inputs) * self.scale" in run.stdout
    assert "smoke test, simulated cpu: gloo on 2 ranks passed" in run.stdout


@needs("torch")
@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")
def test_a_vendors_routine(project):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    script = REPOSITORY / "conftest_examples/adopt/routine.sh"
    output = subprocess.check_output([script], env=project.environment | {"PATH": path}, text=True, timeout=300)
    assert re.findall(r"exit status (\d)", output) == ["1", "0", "1", "0"], output
    assert re.search(r"3  tinyvision.py:12 \[npu\]", output)
    assert "[npu, simulated]\nfail   test_tinyvision.py::test_shade[2]\n" in output
    assert "passed without using their device (1):\n  test_tinyvision.py::test_output_size[npu]" in output
    assert "known.txt: 0 added, 3 removed" in output


@needs("torch", "accelerate")
def test_distributed(project):
    run = example(project, "distributed").pytest(*STRICT)
    assert list(run.outcomes.values()) == ["passed"] * 2, run


@needs("torch", "accelerate", "transformers")
def test_model_repo(project):
    run = example(project, "model_repo").pytest(*STRICT, "--hw-simulate=sim", "--setup-show", HF_HUB_OFFLINE="1")
    assert list(run.outcomes.values()) == ["passed"] * 8, run
    assert run.stdout.count("SETUP    S model") == 2


@needs("torch")
def test_fleet_with_the_commands_of_its_ci_files(project, new_machine):
    example(project, "fleet")
    runners = {
        "cpu": (new_machine(), {"HWMATRIX_EXPECT": "cpu"}),
        "gpu": (new_machine().cuda(nvidia.pcie(2)), {"HWMATRIX_EXPECT": "cuda>=2", "HWMATRIX_ONLY": "accelerator"}),
        "ascend": (new_machine().vendor("npu"), {"HWMATRIX_EXPECT": "npu>=2", "HWMATRIX_ONLY": "accelerator"}),
    }
    for name, (machine, variables) in runners.items():
        run = project.on(machine).pytest(*STRICT, f"--hw-report=reports/{name}.json", HWMATRIX_RUNNER=name, **variables)
        assert run.status == 0, run
    commands = [
        re.search(r"hwmatrix (merge.*\n.*)", project.read(name))[1] for name in ("github-actions.yml", "gitlab-ci.yml")
    ]
    assert [project.hwmatrix(*shlex.split(command)).status for command in commands] == [0, 0]
    shutil.copytree(project.folder / "reports", project.folder / "baseline")
    commands += [
        re.search(r"hwmatrix (diff.*)", project.read(name))[1] for name in ("github-actions.yml", "gitlab-ci.yml")
    ]
    assert [project.hwmatrix(*shlex.split(command)).status for command in commands[2:]] == [0, 0]
    (project.folder / "reports/ascend.json").unlink()
    assert [project.hwmatrix(*shlex.split(command)).status for command in commands] == [1] * 4
    assert "ascend has no new report" in project.read("changes.md")
