"""Makes the real CPU torch answer as a CUDA or ROCm build does. Tensors stay on the CPU, and gloo plays NCCL."""

import os
import types

import torch
import torch.distributed as dist

state = types.SimpleNamespace(current=0, started=False)


def install(devices, *, cuda="13.0", hip=None, nccl=(2, 29, 3), archs=(), peers=(), error=None, nccl_log=""):
    torch.version.cuda, torch.version.hip = (None, hip) if hip else (cuda, None)

    def start():
        if error or not devices:
            raise RuntimeError(error or "No CUDA GPUs are available")
        state.started = True

    def properties(index):
        facts = devices[index]
        major, minor = map(int, facts["arch"].split("."))
        domain, bus, slot = (int(part, 16) for part in facts["address"].removesuffix(".0").split(":"))
        return types.SimpleNamespace(
            name=facts["name"],
            total_memory=facts["memory"],
            major=major,
            minor=minor,
            uuid=facts["uuid"].removeprefix("GPU-"),
            gcnArchName=facts.get("gcn", facts["name"]),
            pci_domain_id=domain,
            pci_bus_id=bus,
            pci_device_id=slot,
        )

    def set_device(index):
        start()
        state.current = index

    vars(torch.cuda).update(
        is_available=lambda: bool(devices) and not error,
        device_count=lambda: len(devices),
        init=start,
        is_initialized=lambda: state.started,
        get_device_properties=properties,
        get_arch_list=lambda: list(archs),
        can_device_access_peer=lambda one, other: sorted((one, other)) in peers,
        set_device=set_device,
        current_device=lambda: state.current,
        synchronize=lambda index=None: None,
        memory_allocated=lambda index=None: 0,
        max_memory_allocated=lambda index=None: 0,
        reset_peak_memory_stats=lambda index=None: None,
    )
    torch._C._cuda_hasPrimaryContext = lambda index: state.started
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch.cuda.nccl.version = lambda: tuple(nccl)

    def on_cpu(value):
        if not (isinstance(value, str) and value.startswith("cuda")):
            return value
        start()
        if fault := devices[torch.device(value).index or 0].get("fault"):
            raise RuntimeError(fault)
        return "cpu"

    real_to, real_ones, real_zeros, real_init = torch.Tensor.to, torch.ones, torch.zeros, dist.init_process_group
    torch.Tensor.to = lambda tensor, *args, **kwargs: real_to(tensor, *map(on_cpu, args), **kwargs)
    torch.ones = lambda *size, device=None, **kwargs: real_ones(*size, device=on_cpu(device), **kwargs)
    # The smoke test's largest messages would take gloo seconds.
    torch.zeros = lambda size, device=None, **kwargs: real_zeros(
        size if on_cpu(device) == device else min(size, 1024), device=on_cpu(device), **kwargs
    )

    def init_process_group(backend, *, device_id=None, **kwargs):
        if backend == "nccl":
            assert device_id == torch.device("cuda", state.current), "the device must be current, and be passed"
            if "NCCL_DEBUG_FILE" in os.environ:
                with open(os.environ["NCCL_DEBUG_FILE"], "w") as log:
                    log.write(nccl_log)
        real_init("gloo", **kwargs)

    dist.init_process_group = init_process_group
    dist.is_backend_available = lambda name: name in ("gloo", "nccl")
