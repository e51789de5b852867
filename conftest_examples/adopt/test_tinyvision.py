import pytest
import tinyvision
import torch


def test_brighten(device):
    assert tinyvision.brighten(torch.ones(2, 2, device=device), 0.5).max() == 1


@pytest.mark.parametrize("width", [2, 3, 8])
def test_shade(device, width):
    assert tinyvision.shade(torch.ones(1, width, device=device))[0, -1] == 1


def test_output_size(device):
    assert tinyvision.output_size(5, 2) == 3
