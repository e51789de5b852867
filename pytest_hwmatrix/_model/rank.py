"""The value of the `hw_rank` fixture."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Rank:
    rank: int
    #: The rank's number on its machine. It is not a device index: use `device`.
    local_rank: int
    world_size: int
    device: str
    #: The torch.distributed backend, such as "nccl" or "gloo".
    collective: str
    #: An empty folder for this test, the same on all ranks of a machine.
    shared_path: Path
