import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM


@pytest.fixture(scope="session")
def device(hw_device):
    return hw_device


@pytest.fixture(scope="session")
def reference():
    """Built from a config, so nothing is downloaded."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=128, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    return LlamaForCausalLM(config).eval()


@pytest.fixture(scope="session")
def checkpoint(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    reference.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def model(checkpoint, hw_device):
    """Loaded once per device, since the tests run grouped by device. Hub kernels would be a download."""
    return LlamaForCausalLM.from_pretrained(checkpoint, device_map=hw_device, use_kernels=False)
