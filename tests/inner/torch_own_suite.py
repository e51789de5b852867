"""Imports PyTorch's own tests of torch.distributed, which its wheel ships. They read these variables on import."""

import os
from unittest import mock

os.environ.setdefault("BACKEND", "nccl")
with mock.patch.dict(os.environ, WORLD_SIZE="2"):
    from torch.testing._internal.common_distributed import TEST_SKIPS
    from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend


class Suite(TestDistBackend, DistributedTest._DistTestBase):
    __test__ = False


SKIPS = {skip.exit_code: skip.message for skip in TEST_SKIPS.values()}
