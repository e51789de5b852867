"""`torch.cuda`, by supplying what it asks of a CUDA build. Its own Python code then runs as it does on hardware."""

import functools
import os
import time
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pytest_hwmatrix._model.inventory import Device
from pytest_hwmatrix._model.masks import innermost_mask
from pytest_hwmatrix._model.simulation import Simulation
from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._simulate.device.built_in import attention, cudnn, graphs
from pytest_hwmatrix._simulate.device.built_in.binding import Shim
from pytest_hwmatrix._simulate.limits import MANAGEMENT_LIBRARY, lacking
from pytest_hwmatrix._simulate.real_drivers import without_hiding_masks
from pytest_hwmatrix._vendors.nvidia import cuda_visible

#: Logging asks for these, and a limit there would skip a whole suite. In percent, °C, mW and MHz.
_IDLE_CARD = {"utilization": 0, "memory_usage": 0, "temperature": 35, "power_draw": 60_000, "clock_rate": 1400}
#: What torch/csrc/cuda/shared/cudart.cpp binds, beside `cudaMemGetInfo`. No stub lists it.
_RUNTIME_NAMES = (
    "cudaError",
    "cudaGetErrorString",
    "cudaHostRegister",
    "cudaHostUnregister",
    "cudaProfilerStart",
    "cudaProfilerStop",
    "cudaStreamCreate",
    "cudaStreamDestroy",
)


class _CudaRuntime(types.SimpleNamespace):
    """What `torch.cuda.cudart()` returns."""

    def __getattr__(self, name: str) -> Any:
        if name not in _RUNTIME_NAMES:
            raise AttributeError(f"module 'torch._C._cudart' has no attribute {name!r}")
        return lacking(f"the CUDA runtime's {name}")


class Runtime:
    """Like the real one, it reads the mask when it starts."""

    def __init__(self, shim: Shim, simulation: Simulation) -> None:
        self._shim, self._simulation = shim, simulation
        self._started_with: list[Device] | None = None

    @property
    def devices(self) -> list[Device]:
        if self._started_with is not None:
            return self._started_with
        all_devices, mask = (
            self._simulation.devices,
            innermost_mask(self._simulation.backend, without_hiding_masks(os.environ)),
        )
        return [all_devices[at] for at in cuda_visible(mask, [each.uuid for each in all_devices]) if at is not None]

    def start(self) -> None:
        if not self.devices:
            raise RuntimeError("No CUDA GPUs are available")
        self._started_with = self.devices
        self._shim.state.count, self._shim.state.started = len(self.devices), True
        for index, device in enumerate(self.devices):
            self._shim.usage[index].capacity = device.memory_bytes or self._shim.usage[index].capacity
        torch.cuda.default_generators = tuple(map(self._shim.default_generator, range(len(self.devices))))

    def properties(self, index: int) -> Any:
        device = self.devices[index]
        arch = device.arch or "8.0"
        # ROCm makes its numbers of the name: gfx942 is 9.4.
        major, minor = (arch[3:-2], arch[-2]) if arch.startswith("gfx") else arch.split(".")
        return types.SimpleNamespace(
            name=device.name,
            gcnArchName=arch if arch.startswith("gfx") else device.name,
            major=int(major),
            minor=int(minor, 16),
            total_memory=self._shim.usage[index].capacity,
            uuid=(device.uuid or f"00000000-0000-0000-0000-{device.index + 1:012x}").removeprefix("GPU-"),
            # An A100's, whatever the card: an inventory does not record these.
            multi_processor_count=108,
            max_threads_per_multi_processor=2048,
            regs_per_multiprocessor=65536,
            warp_size=32,
            shared_memory_per_block=49152,
            L2_cache_size=40 << 20,
            is_integrated=0,
            is_multi_gpu_board=0,
        )

    def can_access_peer(self, one: int, other: int) -> bool:
        pair = tuple(sorted((self.devices[one].index, self.devices[other].index)))
        return pair in (self._simulation.machine.backend(self._simulation.backend).peers or ())

    def gauge(self, reading: Callable[[int], int]) -> Callable[..., int]:
        def read(device: Any = None) -> int:
            with torch.cuda.device(device):
                return reading(torch.cuda.current_device())

        return read

    def exchange_device(self, index: int) -> int:
        if index < 0:
            return -1
        torch.cuda.init()
        earlier = torch_internals.accelerator_call("getDeviceIndex")
        torch_internals.accelerator_call("setDeviceIndex", index)
        return int(earlier)


def provide(shim: Shim, simulation: Simulation, aten: Any) -> list[Any]:
    """Returns what has to stay alive."""
    runtime, versions = Runtime(shim, simulation), simulation.machine.versions
    is_amd = simulation.backend == "rocm"
    torch.version.cuda, torch.version.hip = (
        (None, versions.get("hip") or "7.0") if is_amd else (versions.get("cuda") or "12.6", None)
    )
    functions = {
        "init": runtime.start,
        "getDeviceCount": lambda: len(runtime.devices),
        "getDevice": lambda: torch_internals.accelerator_call("getDeviceIndex"),
        "setDevice": runtime.exchange_device,
        "exchangeDevice": runtime.exchange_device,
        "maybeExchangeDevice": runtime.exchange_device,
        "getArchFlags": lambda: None,
        "hasPrimaryContext": lambda index: bool(shim.usage[index].touched),
        "canDeviceAccessPeer": runtime.can_access_peer,
        "synchronize": lambda: torch_internals.accelerator_call("synchronizeDevice", torch.cuda.current_device()),
        "get_sync_debug_mode": lambda: shim.state.sync_debug_mode,
        "set_sync_debug_mode": functools.partial(_set_sync_debug_mode, shim),
        "setMemoryFraction": shim.set_memory_fraction,
        "getMemoryFraction": shim.memory_fraction,
        "emptyCache": shim.empty_cache,
        "memoryStats": shim.memory_stats,
        "resetPeakMemoryStats": shim.reset_peaks,
        "resetAccumulatedMemoryStats": shim.reset_totals,
        "getAllocatorBackend": lambda: "native",
        "isInBadFork": lambda: bool(shim.state.bad_fork),
        **dict.fromkeys(("ipc_collect", "clearCublasWorkspaces", "sleep"), lambda *args: None),
        **_STREAM_FUNCTIONS,
    }
    nccl_version = tuple(map(int, (versions.get("nccl") or "2.27.3").split(".")))
    torch_internals.provide_bindings(
        {
            "_has_cuda": True,
            "_host_emptyCache": lambda: None,
            # Inductor's CUDA graphs import these two, and `torch.compiler.reset()` imports those.
            "_cuda_CUDAAllocator_AllocatorState": type("AllocatorState", (), {}),
            "_set_cached_tensors_enabled": lambda enabled: None,
            "_nccl_version": lambda: nccl_version[0] << 32 | nccl_version[1] << 16 | nccl_version[2],
            "_nccl_version_suffix": lambda: b"",
            **{f"_cuda_{name}": each for name, each in functions.items()},
            **_PARALLEL_FUNCTIONS,
        }
    )
    torch_internals.replace(
        torch.cuda,
        {
            "_cudart": _CudaRuntime(cudaMemGetInfo=shim.memory_info),
            "_is_in_bad_fork": functions["isInBadFork"],
            # Dynamo needs two functions.
            "_exchange_device": lambda index: runtime.exchange_device(index),
            "_maybe_exchange_device": lambda index: runtime.exchange_device(index),
            # These would ask the real driver.
            **dict.fromkeys(("_device_count_nvml", "_device_count_amdsmi"), lambda: -1),
            **dict.fromkeys(("_get_pynvml_handler", "_get_amdsmi_handler"), lacking(MANAGEMENT_LIBRARY)),
            **{name: runtime.gauge(lambda _, value=value: value) for name, value in _IDLE_CARD.items()},  # type: ignore[misc]
            "device_memory_used": runtime.gauge(lambda index: shim.usage[index].reserved),
            "Stream": CudaStream,
            "Event": CudaEvent,
        },
    )
    vars(torch.cuda)["_get_device_properties"] = runtime.properties
    torch_internals.replace(torch.cuda.streams, {"Stream": CudaStream, "Event": CudaEvent})
    torch.cuda.MemPool.__new__ = lacking("torch.cuda.MemPool")
    torch.cuda.ExternalStream.__new__ = lacking("torch.cuda.ExternalStream")
    # This would warn that torch was built without it. It has other ways to the same results.
    torch_internals.replace(torch.cuda.nccl, {"is_available": lambda tensors: False})
    marks = dict.fromkeys(("rangePushA", "rangePop", "markA", "rangeStartA", "rangeEnd"), lambda *args: 0)
    torch_internals.replace(torch.cuda.nvtx, {"_nvtx": types.SimpleNamespace(**marks)})
    graphs.provide(shim)
    attention.provide(shim, aten)
    cudnn.provide(aten, is_amd=is_amd)
    if not torch.distributed.is_available():
        return []
    from pytest_hwmatrix._simulate.device.built_in.nccl import Nccl

    return Nccl(shim, lambda index: runtime.devices[index].index).install()


def _set_sync_debug_mode(shim: Shim, mode: int) -> None:
    if mode not in (0, 1, 2):
        raise RuntimeError("invalid value of debug_mode, expected one of 0,1,2")
    shim.state.sync_debug_mode = mode


class CudaStream(torch.Stream):  # type: ignore[misc]
    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Any:
        if identity:
            return super().__new__(cls, **identity)
        with torch.cuda.device(device):
            return super().__new__(cls, torch.device("cuda", torch.cuda.current_device()), priority=priority)

    def __init__(self, device: Any = None, priority: int = 0, **identity: int) -> None:
        self.priority = priority

    @property
    def cuda_stream(self) -> int:
        return int(self.stream_id)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: Any = None) -> Any:
        event = event or CudaEvent()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)


class CudaEvent(torch.Event):  # type: ignore[misc]
    is_timed: bool
    recorded_at: float | None

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> Any:
        event = super().__new__(cls, "cuda", blocking=blocking)
        event.is_timed, event.recorded_at = enable_timing, None
        return event

    def record(self, stream: Any = None) -> None:
        torch.cuda.init()
        self.recorded_at = time.perf_counter()
        super().record(stream or torch.cuda.current_stream())

    def wait(self, stream: Any = None) -> None:
        super().wait(stream or torch.cuda.current_stream())

    def elapsed_time(self, end: "CudaEvent") -> float:
        if not (self.is_timed and end.is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self.recorded_at is None or end.recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end.recorded_at - self.recorded_at)


def _identity(stream: Any) -> tuple[int, int, int]:
    return stream.stream_id, stream.device_index, stream.device_type


def _current(index: int) -> tuple[int, int, int]:
    return _identity(torch_internals.accelerator_call("getStream", index))


_STREAM_FUNCTIONS = {
    "getCurrentStream": _current,
    "getCurrentRawStream": lambda index: _current(index)[0],
    "getDefaultStream": lambda index: (0, *_current(index)[1:]),
    "setStream": lambda **identity: torch_internals.accelerator_call("setStream", torch.Stream(**identity)),
}


def _broadcast(tensor: Any, devices: Sequence[int]) -> list[Any]:
    return [tensor.to(torch.device("cuda", index)) for index in devices]


def _broadcast_coalesced(tensors: Sequence[Any], devices: Sequence[int], buffer_size: int) -> list[list[Any]]:
    return [[tensor.detach().to(torch.device("cuda", index)) for tensor in tensors] for index in devices]


def _scatter(tensor: Any, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any) -> list[Any]:
    parts = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return [part.to(torch.device("cuda", index)) for part, index in zip(parts, devices, strict=False)]


def _gather(tensors: Sequence[Any], dim: int, destination: int | None) -> Any:
    device = torch.device("cpu") if destination == -1 else torch.device("cuda", destination)
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


_PARALLEL_FUNCTIONS = {each.__name__: each for each in (_broadcast, _broadcast_coalesced, _scatter, _gather)}
