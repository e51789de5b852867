"""Real NCCL between several processes on one GPU: `python nccl_on_one_card.py RANKS [same-host]`.

NCCL refuses two ranks with one host and one card. NCCL_HOSTID gives each a host of its own, so they use sockets.
"""

import datetime
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def rank_main(rank, size, folder, same_host):
    if not same_host:
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    start = time.perf_counter()
    torch.cuda.set_device(0)
    dist.init_process_group(
        "nccl",
        store=dist.FileStore(f"{folder}/store", size),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=25),
    )
    total = torch.full((1024,), rank + 1.0, device="cuda")
    dist.all_reduce(total)
    assert total.unique().tolist() == [size * (size + 1) / 2]
    figures = {"ranks": size, "start_s": round(time.perf_counter() - start, 2)}
    for name, count, repeats in (("4KB", 1024, 50), ("4MB", 1 << 20, 10), ("64MB", 1 << 24, 2)):
        data = torch.zeros(count, device="cuda")
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            dist.all_reduce(data)
            torch.cuda.synchronize()
        figures[f"all_reduce_{name}_ms"] = round((time.perf_counter() - start) / repeats * 1e3, 2)
    free, whole = torch.cuda.mem_get_info()
    figures["card_MB_per_rank"] = (whole - free) // size >> 20
    if rank == 0:
        print(figures, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    size = int(sys.argv[1])
    mp.spawn(rank_main, (size, tempfile.mkdtemp(), len(sys.argv) > 2), nprocs=size)
