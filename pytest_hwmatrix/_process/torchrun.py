"""This process's place in a job that torchrun started."""

import os
from collections.abc import Mapping
from typing import NamedTuple

_MARK = "TORCHELASTIC_RUN_ID"
_OWNER = "HWMATRIX_TORCHRUN_PID"


class Torchrun(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


def claim_torchrun() -> Torchrun | None:
    """None in any process that merely inherited torchrun's variables from one that has claimed them."""
    if _MARK not in os.environ or os.environ.setdefault(_OWNER, str(os.getpid())) != str(os.getpid()):
        return None
    try:
        return Torchrun(*(int(os.environ[name.upper()]) for name in Torchrun._fields))
    except (KeyError, ValueError):
        return None


def without_torchrun(environment: Mapping[str, str]) -> dict[str, str]:
    """For a child that is not one of the job's ranks."""
    if _MARK not in environment:
        return dict(environment)
    job = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    return {name: value for name, value in environment.items() if not name.startswith(job)}
