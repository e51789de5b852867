"""The habits of torch-npu 2.14.0.

- A failed task queue raises once, and then drops every operator (csrc/core/npu/NPUQueue.cpp).
- With TASK_QUEUE_ENABLE=2, the queue's own thread checks an operator's arguments (op-plugin, op_api_common.h).
- A cast to float64 on the card gives float32 (ToKernelNpu.cpp).
- HCCL starts at the first collective, and an exit handler closes it (_init/core/runtime_lifecycle.py). Without that,
  the card's helper process lingers, and a new start fails with EJ0001.
"""

import atexit
import os
import time
import types

import torch

_LINGERS = 5


def install(device, folder, lingers=False):
    device.get_device_properties = lambda index: types.SimpleNamespace(
        name="Ascend910B2", total_memory=64 << 30, major=None, minor=None, uuid="00000000-0000-0000-0000-000000000000"
    )
    # As with TORCH_TRANSFER_TO_NPU=1.
    torch.cuda.is_available, torch.cuda.device_count = device.is_available, device.device_count
    if mask := os.environ.get("ASCEND_RT_VISIBLE_DEVICES"):
        device.number_of = lambda index: int(mask.split(",")[index or 0])
    TaskQueue().install(device)
    if lingers:
        Hccl(folder).install()


class TaskQueue:
    def __init__(self):
        self._state, self._last_result = "running", 0.0

    def install(self, device):
        real_to, real_item, real_synchronize = torch.Tensor.to, torch.Tensor.item, device.synchronize

        def to(tensor, *args, **kwargs):
            if tensor.device.type == "npu" and args[:1] == (torch.float64,):
                return real_to(tensor, torch.float32)
            if tensor.device.type == "npu" and args and str(args[0]).startswith("torch.float8"):
                if os.environ.get("TASK_QUEUE_ENABLE") != "2":
                    raise RuntimeError("call aclnnInplaceCopy failed")
                self.fail()
            return real_to(tensor, *args, **kwargs)

        def item(tensor):
            if tensor.device.type != "npu":
                return real_item(tensor)
            if self._runs():
                self._last_result = real_item(tensor)
            return self._last_result  # the allocator hands out the same block again

        torch.Tensor.to, torch.Tensor.item = to, item
        device.synchronize = lambda index=None: self._runs() and real_synchronize(index)
        device.launch_a_bad_operator = self.fail

    def fail(self):
        self._state = "failed" if self._state == "running" else self._state

    def _runs(self):
        if self._state == "failed":
            self._state = "exited"
            raise RuntimeError("The Inner error is reported as above. The process exits for this inner error")
        return self._state == "running"


class Hccl:
    def __init__(self, folder):
        self._folder, self._helper = folder, None

    def install(self):
        real = torch.distributed.all_reduce
        torch.distributed.all_reduce = lambda *args, **kwargs: self._start() or real(*args, **kwargs)

        def shut_down():
            if self._helper is not None:
                self._helper.unlink()

        shut_down.__module__ = "torch_npu._init.core.runtime_lifecycle"
        atexit.register(shut_down)

    def _start(self):
        if self._helper is not None:
            return
        helper = self._folder / f"hccp-{os.environ['RANK']}"
        refusal = self._folder / "EJ0001"
        if helper.exists() and not refusal.exists():
            refusal.touch()  # the clock starts now, so that a slow start can't miss the refusal
        if helper.exists() and time.time() < refusal.stat().st_mtime + _LINGERS:
            raise RuntimeError(
                "[ERROR] HCCL error in: torch_npu/csrc/distributed/ProcessGroupHCCL.cpp:64\n"
                "[ERROR] (PID:1, Device:0, RankID:0) ERR02200 DIST call hccl api failed.\n"
                "EJ0001: Failed to initialize the HCCP process. Reason: Maybe the last training process is running."
            )
        helper.touch()
        self._helper = helper
