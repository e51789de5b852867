import copy

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel


@pytest.fixture
def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


@pytest.fixture
def batch():
    return torch.linspace(-1, 1, 8 * 4).reshape(8, 4)


@pytest.mark.hw_distributed(world_size=2)
def test_ddp_matches_single_process(hw_rank, model, batch, hw_assert_close):
    replica = DistributedDataParallel(copy.deepcopy(model).to(hw_rank.device))
    share = batch.chunk(hw_rank.world_size)[hw_rank.rank]
    replica(share.to(hw_rank.device)).square().mean().backward()

    model(batch).square().mean().backward()
    hw_assert_close([p.grad for p in replica.parameters()], [p.grad for p in model.parameters()])


@pytest.mark.hw_distributed(world_size=2)
def test_a_step_through_accelerate_keeps_the_replicas_equal(hw_accelerate, model, batch):
    before = model[0].weight.detach().clone()
    loader = torch.utils.data.DataLoader(batch, batch_size=4)
    model, optimizer, loader = hw_accelerate.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)
    for share in loader:
        hw_accelerate.backward(model(share).square().mean())
        optimizer.step()

    weights = hw_accelerate.gather(hw_accelerate.unwrap_model(model)[0].weight.detach()[None]).cpu()
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], before)
