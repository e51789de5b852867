import copy

import pytest
import torch


def test_forward_matches_the_cpu(reference, batch, hw_device, hw_assert_close):
    """One case for each backend that this machine has."""
    model = copy.deepcopy(reference).to(hw_device)
    hw_assert_close(model(batch.to(hw_device)), reference(batch), rtol=1e-3, atol=1e-3)


@pytest.mark.requires_backend("npu")
def test_half_precision_on_ascend(reference, batch, hw_device):
    model = copy.deepcopy(reference).to(hw_device, torch.float16)
    assert model(batch.to(hw_device, torch.float16)).isfinite().all()


@pytest.mark.min_gpus(2)
def test_model_split_over_two_devices(reference, batch, hw_devices, hw_assert_close):
    first, second = hw_devices
    model = copy.deepcopy(reference)
    hidden = model[:2].to(first)(batch.to(first))
    hw_assert_close(model[2:].to(second)(hidden.to(second)), reference(batch), rtol=1e-3, atol=1e-3)


@pytest.mark.requires_nvlink
def test_copy_over_nvlink(batch, hw_devices):
    """`hw_devices` is a pair that really is linked, which need not be 0 and 1."""
    assert torch.equal(batch.to(hw_devices[0]).to(hw_devices[1]).cpu(), batch)
