"""Run by `test_cuda`, under `--hw-simulate`: transformers and accelerate, given no device."""

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState

KIND = torch.accelerator.current_accelerator().type


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


@pytest.fixture
def saved(tmp_path):
    config = transformers.LlamaConfig(vocab_size=64, hidden_size=64, intermediate_size=32, num_hidden_layers=1)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("on_cpu", [False, True])
def test_accelerator(on_cpu):
    assert Accelerator(cpu=on_cpu).device.type == ("cpu" if on_cpu else KIND)


@pytest.mark.parametrize("on_cpu", [False, True])
def test_trainer(tmp_path, on_cpu):
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, report_to=[], save_strategy="no", use_cpu=on_cpu)
    transformers.Trainer(model := Model(4, 4), arguments, train_dataset=[{"x": torch.ones(4)}] * 8).train()
    assert model.weight.device.type == ("cpu" if on_cpu else KIND)


def test_device_map(saved):
    assert transformers.LlamaForCausalLM.from_pretrained(saved, device_map="auto").device.type == KIND


@pytest.mark.parametrize("device", [None, -1])
def test_pipeline(saved, device):
    model = transformers.LlamaForCausalLM.from_pretrained(saved)
    pipeline = transformers.FeatureExtractionPipeline(model=model, tokenizer=object(), device=device)
    assert pipeline.device.type == model.device.type == ("cpu" if device else KIND)


def test_torch_device():
    from transformers.testing_utils import backend_device_count, torch_device

    assert torch_device == KIND
    assert backend_device_count(torch_device) == 1


def test_kernels_from_the_hub_are_a_limit():
    from transformers.integrations import hub_kernels

    hub_kernels._ensure_kernels_enabled()
