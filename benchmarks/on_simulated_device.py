"""Run by `benchmarks.simulation` in a process of its own, since a device can't be unregistered."""

import itertools
import json
import statistics
import sys
import time
import warnings
from typing import Any

import torch
from torch.utils._pytree import tree_map

from pytest_hwmatrix._model.simulation import Simulation
from pytest_hwmatrix._simulate.device.install import install

DEVICE = "sim:1"
SAMPLES = 10
# These return uninitialised memory, so only shapes and dtypes can be compared.
UNINITIALISED = ("empty", "new_empty", "resize_")


def time_step() -> None:
    seconds = {}
    for name, device in (("cpu", "cpu"), ("simulated", DEVICE)):
        layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 2).to(device)
        optimizer, batch, times = torch.optim.AdamW(model.parameters()), torch.randn(8, 64, 128).to(device), []
        for _ in range(20):
            start = time.perf_counter()
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.perf_counter() - start)
        seconds[name] = statistics.median(times)
    print(json.dumps(seconds | {"parameters": sum(parameter.numel() for parameter in model.parameters())}))


def compare_operators(skip: int) -> None:
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    operators = {
        operator.full_name: operator
        for operator in op_db
        if torch.float32 in operator.supported_dtypes("cpu") and "jiterator" not in operator.name  # CUDA only
    }
    with open("outcomes", "a", buffering=1) as log:
        for name, operator in list(operators.items())[skip:]:
            print(name, "crash", sep="\t", file=log)
            try:
                for sample in itertools.islice(operator.sample_inputs("cpu", torch.float32), SAMPLES):
                    compare(operator, (sample.input, sample.args, sample.kwargs))
                outcome = "match"
            except Exception as error:
                outcome = " ".join(f"{type(error).__name__}: {error}".split())[:150]
            print(name, outcome, sep="\t", file=log)
        print("end", "", sep="\t", file=log)


def compare(operator: Any, arguments: Any) -> None:
    results = []
    for first, args, kwargs in (tree_map(to_device, arguments), arguments):
        torch.manual_seed(0)
        results.append(operator(first, *args, **kwargs))
    if operator.name.startswith(UNINITIALISED):
        results = [torch.zeros_like(result) for result in results]
    torch.testing.assert_close(*results, check_device=False, equal_nan=True)


def to_device(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return DEVICE if isinstance(value, str | torch.device) and str(value) == "cpu" else value
    if value.layout != torch.strided:
        return value.to(DEVICE)
    # With its whole storage, so that views keep their strides and offsets.
    whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(DEVICE)
    return whole.as_strided(value.shape, value.stride(), value.storage_offset())


install(Simulation("sim", 2))
if sys.argv[1] == "step":
    time_step()
else:
    compare_operators(int(sys.argv[2]))
