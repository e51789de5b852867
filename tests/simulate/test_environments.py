"""A run that says it is simulated is simulated, children included, wherever Python and the plugin come from."""

import os
import shutil
import sysconfig
import venv
from pathlib import Path

import pytest

from harness import REPOSITORY, linux_only, needs

pytestmark = [needs("torch"), linux_only]
INSTALLED = Path(sysconfig.get_path("purelib"))

SUITE = """
import os, shlex, subprocess, sys, pytest, torch

# This spares most children the seconds that importing torch takes.
IS_FOLLOWED = [sys.executable, "-c", "import sys; assert 'pytest_hwmatrix._simulate.children.in_child' in sys.modules"]
HAS_THE_DEVICE = [sys.executable, "-c", "import torch; assert torch.ones(1, device='sim').device.type == 'sim'"]
ON_IMPORT = torch.accelerator.current_accelerator()

def test_here(): assert ON_IMPORT.type == "sim"
def test_child_with_its_own_path():
    subprocess.run(HAS_THE_DEVICE, env={"PYTHONPATH": "src", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, check=True)
def test_projects_own_sitecustomize():
    code = IS_FOLLOWED[-1] + "; import sitecustomize; assert sitecustomize.IS_THE_PROJECTS"
    subprocess.run([sys.executable, "-c", code], env={"PYTHONPATH": "custom"}, check=True)
def test_posix_spawn(): assert os.waitpid(os.posix_spawn(sys.executable, IS_FOLLOWED, {}), 0)[1] == 0
def test_exec(): assert os.spawnve(os.P_WAIT, sys.executable, IS_FOLLOWED, {}) == 0
"""
#: Only the installed .pth file reaches these.
WHEN_INSTALLED = """
def test_shell(): subprocess.run("PYTHONPATH=src " + shlex.join(HAS_THE_DEVICE), shell=True, check=True)
def test_env(): subprocess.run(["env", "-u", "PYTHONPATH", *IS_FOLLOWED], check=True)
@pytest.mark.parametrize("flag", ["-I", "-E"])
def test_flag(flag): subprocess.run([sys.executable, flag, *IS_FOLLOWED[1:]], check=True)
@pytest.mark.hw_isolated
def test_in_a_rank(): assert ON_IMPORT.type == "sim"
"""


@pytest.fixture
def project(project):
    return project.write("custom/sitecustomize.py", "IS_THE_PROJECTS = True")


def new_environment(folder, leave_out):
    """Make a virtual environment with links to our packages, less those with `leave_out` in their names."""
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/*/site-packages"))
    for path in INSTALLED.iterdir():
        if not any(word in path.name for word in leave_out):
            (site / path.name).symlink_to(path)
    return site


def test_without_torchs_autoload_and_however_a_child_is_started(project):
    project.write("test_it.py", SUITE + WHEN_INSTALLED)
    run = project.pytest("--hw-simulate=sim", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert list(run.outcomes.values()) == ["passed"] * 10, run


def test_with_the_package_only_on_pythonpath(project, monkeypatch):
    project.with_new_interpreters()
    new_environment(project.folder / "venv", leave_out=["hwmatrix"])
    monkeypatch.setattr("sys.executable", str(project.folder / "venv/bin/python"))
    path = os.pathsep.join([str(REPOSITORY), project.environment.get("PYTHONPATH", "")])
    options = ["-p", "pytest_hwmatrix.plugin", "--hw-simulate=sim", "test_it.py"]
    run = project.write("test_it.py", SUITE).pytest(*options, PYTHONPATH=path)
    assert list(run.outcomes.values()) == ["passed"] * 5, run


def test_a_child_in_another_environment_is_not_simulated_and_the_report_says_so(project, shim):
    new_environment(project.folder / "no_plugin", leave_out=["hwmatrix"])
    site = new_environment(project.folder / "other_torch", leave_out=[])
    (site / "torch").unlink()
    (site / "torch").mkdir()
    for path in (INSTALLED / "torch").iterdir():
        if path.name not in ("version.py", "__pycache__"):
            (site / "torch" / path.name).symlink_to(path)
    (site / "torch/version.py").write_text((INSTALLED / "torch/version.py").read_text() + "git_version = 'other'\n")
    site = new_environment(project.folder / "same", leave_out=["hwmatrix"])
    shutil.copytree(REPOSITORY / "pytest_hwmatrix", site / "pytest_hwmatrix")
    project.write(
        "test_it.py",
        """
        import subprocess
        def has_cuda(environment):
            code = "import torch; print(torch.cuda.is_available())"
            return subprocess.check_output([f"{environment}/bin/python", "-c", code], text=True) == "True\\n"
        def test_no_plugin(): assert not has_cuda("no_plugin")
        def test_other_torch(): assert not has_cuda("other_torch")
        def test_same(): assert has_cuda("same")
        """,
    )
    run = project.pytest(
        "--hw-simulate=cuda", f"--hw-cache-dir={shim().parents[1]}", "--hw-report=run.json", "test_it.py"
    )
    assert run.status == 0, run
    limits = {each["test"].partition("::")[2]: each.get("limits") for each in project.read_json("run.json")["results"]}
    assert limits == {
        "test_no_plugin": ["devices for a child in an environment without this pytest-hwmatrix"],
        "test_other_torch": ["devices for a child in an environment with another torch"],
        "test_same": None,
    }


def test_outside_a_simulated_run_the_pth_file_changes_nothing(project):
    code = f"""
import site, sys
path = list(sys.path)
site.addpackage({str(INSTALLED)!r}, "pytest_hwmatrix.pth", set())
print([folder for folder in sys.path if folder not in path], [name for name in sys.modules if "hwmatrix" in name])
"""
    assert project.python("-S", "-c", code).output == "[] []\n"
    assert project.python("-S", "-c", code, HWMATRIX_SIMULATED_SITE="run").output == "['run'] []\n"


SEEDS = """
import multiprocessing, torch

device = torch.accelerator.current_accelerator()

def draw(_):
    return tuple(torch.rand(4, device=device).tolist())

def in_two_forks():
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        return set(pool.map(draw, range(2), chunksize=1))

def test_forks_draw_apart(): assert len(in_two_forks()) == 2
def test_forks_keep_the_users_seed():
    torch.manual_seed(0)
    assert len(in_two_forks()) == 1
"""


@pytest.mark.parametrize("name", ["sim", "cuda", "mps"])
def test_each_process_seeds_its_devices_at_random(project, shim, name):
    options = [] if name == "sim" else [f"--hw-cache-dir={shim().parents[1]}"]
    run = project.write("test_it.py", SEEDS).pytest(f"--hw-simulate={name}", *options)
    assert list(run.outcomes.values()) == ["passed"] * 2, run
