"""Each test but the first has a placement bug that the CPU hides."""

import torch


class Scaled(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.scale = torch.full((4,), 2.0)  # bug: not a buffer, so `.to()` leaves it behind

    def forward(self, inputs):
        return super().forward(inputs) * self.scale


def test_correct_code(hw_device):
    assert torch.ones(4, device=hw_device).cumsum(0).cpu().numpy().max() == 4


def test_a_tensor_that_was_never_moved(hw_device):
    assert Scaled().to(hw_device)(torch.ones(4, device=hw_device)).shape == (4,)


def test_numpy_on_a_device_tensor(hw_device):
    assert torch.ones(4, device=hw_device).numpy().sum() == 4  # bug: no `.cpu()`


def test_a_hard_coded_cuda(hw_device):
    inputs = torch.ones(4)
    if hw_device != "cpu":
        inputs = inputs.cuda()  # bug: not every accelerator is CUDA
    assert inputs.sum() == 4


def test_two_cards_mixed_up(hw_device):
    last_card = torch.device(torch.device(hw_device).type, torch.get_device_module(hw_device).device_count() - 1)
    head = torch.nn.Linear(4, 1).to(last_card)
    assert head(torch.ones(4, device=hw_device)).shape == (1,)  # bug: the input stays on the first card
