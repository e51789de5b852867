"""Run by `test_rules` on one simulated card, and by `tests/hardware/` on a real one: unedited parallel training."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

pytestmark = [pytest.mark.hw_distributed([2, 4]), pytest.mark.requires_backend("cuda")]


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))).cuda()


def test_each_is_a_host_with_one_card(hw_rank):
    assert hw_rank.device == "cuda:0"
    assert hw_rank.local_rank == 0
    assert os.environ["LOCAL_WORLD_SIZE"] == "1"
    assert torch.cuda.device_count() == 1
    assert dist.get_backend() == "nccl"


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "tensor parallel", "both"])
def test_gradients_match_one_process(hw_rank, model, kind):
    from torch.distributed import fsdp
    from torch.distributed.tensor import DTensor, parallel

    batch = torch.randn(4, 8, device="cuda")
    reference = copy.deepcopy(model)
    columns = {"tensor parallel": hw_rank.world_size, "both": 2}.get(kind, 1)
    mesh = dist.init_device_mesh("cuda", (hw_rank.world_size // columns, columns), mesh_dim_names=("data", "model"))
    if columns > 1:
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh["model"], plan)
    if kind in ("fsdp2", "both"):
        fsdp.fully_shard(model, mesh=mesh["data"])
    wrapped = nn.parallel.DistributedDataParallel(model, [hw_rank.local_rank]) if kind == "ddp" else model
    wrapped(batch.chunk(mesh["data"].size())[mesh["data"].get_local_rank()]).square().mean().backward()
    reference(batch).square().mean().backward()
    gradient = model[0].weight.grad
    assert_close(gradient.full_tensor() if isinstance(gradient, DTensor) else gradient, reference[0].weight.grad)


def test_pipeline_parallelism(hw_rank, model):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    batch = torch.randn(4, 8, device="cuda")
    layers = 4 // hw_rank.world_size
    part = copy.deepcopy(model[hw_rank.rank * layers :][:layers])
    stage = PipelineStage(part, hw_rank.rank, hw_rank.world_size, torch.device(hw_rank.device))
    ScheduleGPipe(stage, 2, nn.MSELoss()).step(*[batch] * stage.is_first, target=batch if stage.is_last else None)
    nn.MSELoss()(model(batch), batch).backward()
    assert_close(part[0].weight.grad, model[hw_rank.rank * layers].weight.grad)


def test_accelerate(hw_rank, model):
    accelerator = pytest.importorskip("accelerate").Accelerator()
    prepared = accelerator.prepare(model)
    accelerator.backward(prepared(torch.full((1, 8), 1.0 + hw_rank.rank, device="cuda")).sum())
    accelerator.wait_for_everyone()
    gradients = accelerator.gather(model[0].weight.grad[None])
    assert_close(gradients, gradients[:1].expand(hw_rank.world_size, -1, -1))
