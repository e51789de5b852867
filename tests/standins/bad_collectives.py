"""Injects a fault into one rank's collective, on top of real gloo."""

import os
import time

import torch
import torch.distributed as dist


def install_from_environment():
    """So that runs with unlike faults can share one machine, and its probe."""
    install(*os.environ["STANDIN_FAULT"].split())


def install(operation, fault, rank=1, devices=None, cured_by=None):
    """With `devices`, the fault needs that pair of CUDA devices in the group, and shows on the second."""
    real = getattr(dist, operation)

    def is_hit():
        if cured_by and os.environ.get(cured_by):
            return False
        if devices is None:
            return dist.get_rank() == rank
        present = [None] * dist.get_world_size()
        dist.all_gather_object(present, torch.cuda.current_device())
        return set(devices) <= set(present) and torch.cuda.current_device() == devices[1]

    def faulty(tensor, *args, **kwargs):
        hit = is_hit()
        if hit and fault == "hang":
            time.sleep(600)
        if hit and fault == "crash":
            os.abort()
        if hit and fault == "raise":
            raise RuntimeError("NCCL error: unhandled system error")
        if fault == "lack":  # on every rank, as when torch has no kernel for the device
            raise NotImplementedError("Could not run 'c10d::send' with arguments from this backend")
        works = real(tensor, *args, **kwargs)
        if operation == "batch_isend_irecv":
            tensor = [each.tensor for each in tensor if each.op is dist.irecv]
            while works:
                works.pop().wait()
        if hit and fault == "corrupt":
            (tensor[0] if isinstance(tensor, list) else tensor)[5] = -1
        return works

    setattr(dist, operation, faulty)
