"""What depends on torch's age. `tox -e oldest-torch` runs it on the oldest that is supported."""

import importlib.util
import shutil

import pytest

from harness import REPOSITORY, needs
from pytest_hwmatrix._model.inventory import OLDEST_TO_SIMULATE, is_older
from pytest_hwmatrix._simulate.installed_torch import torch_build

VERSION = str(torch_build()["__version__"]) if importlib.util.find_spec("torch") else ""
on_older_torch = pytest.mark.skipif(
    not is_older(VERSION, OLDEST_TO_SIMULATE), reason=f"needs a torch before {OLDEST_TO_SIMULATE}"
)


@pytest.mark.parametrize(
    ("device", "reason"), [("npu:2", "needs torch 2.12 or later, and this is 2.9.1"), ("cuda:2", "this is 2.9.1")]
)
def test_simulation_is_refused_before_a_conftest_imports_torch(new_project, device, reason):
    project = new_project()
    project.write("torch/__init__.py", "raise RuntimeError").write("torch/version.py", "__version__ = '2.9.1'")
    run = project.write("conftest.py", "import torch").pytest(f"--hw-simulate={device}")
    assert run.status == 4, run
    assert reason in run.stderr, run
    assert "--hw-plan" in run.stderr, run
    assert "sim:2" not in run.stderr


@needs("torch")
def test_ranks_disagree_on_the_reduction(project):
    source = """
        import pytest, torch, torch.distributed as dist
        @pytest.mark.hw_distributed(2)
        def test_it(hw_rank):
            dist.all_reduce(torch.ones(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][dist.get_rank()])
        """
    (case,) = project.write("test_it.py", source).pytest().cases.values()
    assert "the reduction of all_reduce: SUM on rank 0 and MAX on rank 1" in case.message


@on_older_torch
@pytest.mark.parametrize("example", ["quickstart", pytest.param("distributed", marks=needs("accelerate"))])
def test_the_examples_pass_without_a_warning(project, example):
    shutil.copytree(REPOSITORY / "conftest_examples" / example, project.folder, dirs_exist_ok=True)
    run = project.pytest()
    assert run.status == 0, run
    assert run.row("cpu")[0] > 0, run
    assert "is older than" not in run.output, run


@on_older_torch
def test_the_older_switches_come_back_in_a_rank(project):
    source = """
        import pytest, torch
        from torch import backends

        CHANGES = [
            "torch.set_float32_matmul_precision('medium')",
            "backends.cuda.matmul.allow_tf32 = True",
            "backends.cudnn.allow_tf32 = False",
            "backends.cuda.enable_flash_sdp(False)",
            "torch.set_autocast_dtype('cpu', torch.float16)",
            "torch.set_default_device('meta')",
            "",
        ]

        def state():
            found = [torch.get_float32_matmul_precision(), backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32]
            return [*found, backends.cuda.flash_sdp_enabled(), torch.get_autocast_dtype("cpu"), torch.ones(1).device]

        AT_FIRST = state()

        @pytest.mark.hw_distributed(2)
        @pytest.mark.parametrize("change", CHANGES)
        def test_it(change):
            assert state() == AT_FIRST
            exec(change)
        """
    run = project.write("test_it.py", source).pytest()
    assert list(run.outcomes.values()) == ["passed"] * 7, run
