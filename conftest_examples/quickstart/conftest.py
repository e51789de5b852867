import pytest
import torch


@pytest.fixture(scope="session")
def reference():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 4))


@pytest.fixture
def batch():
    return torch.linspace(-1, 1, 16 * 8).reshape(16, 8)
