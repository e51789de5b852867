"""Run by the `simulation` and `operators` groups, in a process that has a simulated device."""

import copy
import itertools
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device(torch.accelerator.current_accelerator().type, torch.accelerator.device_count() - 1)
SAMPLES = 10
# These return uninitialised memory, so only shapes and dtypes can be compared.
UNINITIALISED = ("empty", "new_empty", "resize_")


def timed(prepare: Callable[[Any], Callable[[], object]], rounds: int) -> list[float]:
    """Return the median time on the simulated device and on the CPU, which take turns."""
    actions = [prepare(DEVICE), prepare("cpu")]
    times = ([], [])
    for _ in range(rounds):
        for action, taken in zip(actions, times, strict=True):
            start = time.perf_counter()
            action()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


def time_all() -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=128, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    llama = LlamaForCausalLM(config).eval()

    def generation(device: Any) -> Callable[[], object]:
        model = copy.deepcopy(llama).to(device)
        prompt = torch.tensor([[3, 4, 5]], device=device)
        return lambda: model.generate(prompt, min_new_tokens=16, max_new_tokens=16, do_sample=False)

    def training(device: Any) -> Callable[[], object]:
        layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 2).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        batch = torch.randn(8, 64, 128).to(device)

        def step() -> None:
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    print(json.dumps({"generate": timed(generation, 21), "step": timed(training, 21)}))


def compare_operators(skip: int) -> None:
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    operators = {
        operator.full_name: operator
        for operator in op_db
        if all(torch.float32 in operator.supported_dtypes(where) for where in ("cpu", "cuda"))
        and "jiterator" not in operator.name  # compiled for CUDA alone
    }
    with open("outcomes", "a", buffering=1) as log:
        for name, operator in list(operators.items())[skip:]:
            print(name, "crash", sep="\t", file=log)
            try:
                backward = operator.supports_autograd and torch.float32 in operator.supported_backward_dtypes("cpu")
                samples = operator.sample_inputs("cpu", torch.float32, requires_grad=backward)
                for sample in itertools.islice(samples, SAMPLES):
                    compare(operator, (sample.input, sample.args, sample.kwargs))
                outcome = "match"
            except Exception as error:
                outcome = " ".join(f"{type(error).__name__}: {error}".split())[:150]
            print(name, outcome, sep="\t", file=log)
        print("end", "", sep="\t", file=log)


def compare(operator: Any, arguments: Any) -> None:
    moved = tree_map(to_device, arguments)
    if operator.name == "tensor_split":  # torch wants its indices on the CPU, on real devices too
        moved = (moved[0], *arguments[1:])
    torch.testing.assert_close(
        run(operator, moved), run(operator, arguments), check_device=False, equal_nan=True, rtol=1e-4, atol=1e-4
    )


def run(operator: Any, arguments: Any) -> Any:
    """Return an operator's results, and the gradients of its inputs."""
    torch.manual_seed(0)
    first, args, kwargs = arguments
    results = operator(first, *args, **kwargs)
    if operator.name.startswith(UNINITIALISED):
        return torch.zeros_like(results)
    outputs, inputs = (
        [each for each in tree_leaves(side) if getattr(each, "requires_grad", False)] for side in (results, arguments)
    )
    # Magnitudes, since the gradient of an eigenvector's sign or phase is not defined.
    total = sum(output.to_dense().abs().sum() for output in outputs)
    return results, torch.autograd.grad(total, inputs, allow_unused=True) if outputs and inputs else ()


def to_device(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return DEVICE if isinstance(value, str | torch.device) and str(value) == "cpu" else value
    if value.layout != torch.strided:
        return value.to(DEVICE)
    # With its whole storage, so that views keep their strides and offsets.
    whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(DEVICE)
    return whole.as_strided(value.shape, value.stride(), value.storage_offset()).requires_grad_(value.requires_grad)


if sys.argv[1] == "time":
    time_all()
else:
    compare_operators(int(sys.argv[2]))
