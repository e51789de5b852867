import copy

import pytest
import torch

PROMPT = torch.tensor([[5, 17, 42, 99]])


@pytest.mark.hw_dtypes("float32", "float16", "bfloat16")
@torch.no_grad()
def test_logits_match_the_cpu(model, reference, device, hw_dtype, hw_assert_close):
    logits = copy.deepcopy(model).to(hw_dtype)(PROMPT.to(device)).logits
    hw_assert_close(logits, reference(PROMPT).logits.to(hw_dtype))


def test_greedy_tokens_match_the_cpu(model, reference, device):
    tokens = model.generate(PROMPT.to(device), max_new_tokens=4, do_sample=False)
    assert tokens.tolist() == reference.generate(PROMPT, max_new_tokens=4, do_sample=False).tolist()
