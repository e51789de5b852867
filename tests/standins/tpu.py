"""The habits of torch-tpu 0.2.0 (_internal/utils/hardware.py, annotations.py, common/environment.cc).

Its count ignores the masks, and libtpu's one lock per host is lifted only for the workers of a distributed job.
"""

import os
import sys
import time
import types

import torch

from standins.vendors import on_transfer, take

_TOPOLOGIES = {"TPU v5p": {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}, "TPU v6e": {1: "1,1,1", 4: "2,2,1", 8: "2,4,1"}}


def install(device, folder, model="TPU v6e"):
    device.chip = None

    def only_for_torch(function):
        def guarded(*args):
            if not sys._getframe(1).f_globals["__name__"].startswith("torch."):
                raise RuntimeError("use torch.accelerator")
            return function(*args)

        return guarded

    def set_tpu_launch_env(*, nproc_per_node):
        if "TPU_WORKER_HOSTNAMES" in os.environ:
            raise ValueError("JOB_COMPLETION_INDEX must be set for a job on several hosts")
        if nproc_per_node not in _TOPOLOGIES[model]:
            raise RuntimeError(f"No TPU topology found for count: {nproc_per_node}")
        os.environ["TORCH_TPU_TOPOLOGY"] = _TOPOLOGIES[model][nproc_per_node]

    def start(tensor, target):
        if device.chip is None:
            if "TORCH_TPU_TOPOLOGY" not in os.environ and not take(folder / "libtpu_lockfile"):
                raise RuntimeError("ABORTED: The TPU is already in use by another process")
            time.sleep(0.5)  # long enough for processes that have started together to meet
            chosen = os.environ.get("TPU_VISIBLE_DEVICES", "")
            device.chip = int(chosen if chosen.isdigit() else os.environ.get("LOCAL_RANK", 0))
        return tensor

    def init_process_group(backend, **options):
        assert os.environ["TORCH_TPU_TOPOLOGY"] == _TOPOLOGIES[model][options["world_size"]]
        real_init(backend, **options)

    for name in ("is_available", "device_count", "set_device", "synchronize", "current_device"):
        setattr(device, name, only_for_torch(getattr(device, name)))
    device.get_device_properties = lambda index: types.SimpleNamespace(name=model, total_memory=32 << 30)
    device.distributed = types.SimpleNamespace(set_tpu_launch_env=set_tpu_launch_env)
    real_init, torch.distributed.init_process_group = torch.distributed.init_process_group, init_process_group
    on_transfer("tpu", start)
    print("libtpu says hello")
