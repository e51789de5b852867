"""`tox -e torch-suite`: PyTorch's own tests of torch.distributed, which its CI runs on real NCCL."""

import os

import pytest
import torch
import torch.distributed as dist
from torch_own_suite import SKIPS, Suite

TESTS = {name: getattr(Suite, name) for name in dir(Suite) if name.startswith("test_")}
# Not known to work on simulated cards.
del TESTS["test_ddp_uneven_inputs"]


@pytest.mark.requires_backend("cuda")
@pytest.mark.hw_distributed(2, init_group=False, timeout=120)
@pytest.mark.parametrize("name", [name for name, test in TESTS.items() if not hasattr(test, "__unittest_skip__")])
def test_torch(hw_rank, name):
    os.environ["TEMP_DIR"] = str(hw_rank.shared_path)
    for folder in ("barrier", "test_dir"):
        (hw_rank.shared_path / folder).mkdir(exist_ok=True)
    torch.manual_seed(1234)
    case = Suite(name)
    case.rank, case.file_name = hw_rank.rank, str(hw_rank.shared_path / "store")
    dist.init_process_group(os.environ["BACKEND"], init_method=case.init_method, rank=case.rank, world_size=2)
    case._barrier()
    try:
        getattr(case, name)()
    except SystemExit as leaving:
        if leaving.code not in SKIPS:
            raise
        pytest.skip(SKIPS[leaving.code])
    case._barrier()
