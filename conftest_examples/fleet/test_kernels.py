import pytest
import torch


def test_matmul(hw_device):
    ones = torch.ones(4, 4, device=hw_device)
    assert (ones @ ones).sum().item() == 64


@pytest.mark.hw_dtypes("float32", "float16")
def test_softmax(hw_device, hw_dtype):
    assert torch.zeros(4, device=hw_device, dtype=hw_dtype).softmax(0).tolist() == [0.25] * 4


@pytest.mark.requires_backend("npu")
def test_ascend_layout(hw_device):
    assert torch.ones(2, 3, device=hw_device).T.contiguous().stride() == (2, 1)


@pytest.mark.hw_distributed(world_size=2)
def test_all_reduce(hw_rank):
    total = torch.ones(1, device=hw_rank.device)
    torch.distributed.all_reduce(total)
    assert total.item() == 2


@pytest.mark.requires_nvlink(8)
@pytest.mark.min_gpu_memory("80GB")
def test_eight_way_ring(hw_devices):
    token = torch.zeros(1)
    for device in hw_devices:
        token = token.to(device) + 1
    assert token.item() == 8
