"""The smoke test under torchrun: each process starts its own rank, and all reach the same verdict."""

import dataclasses
from collections.abc import Sequence

from pytest_hwmatrix._model.codec import decode, encode
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._select.verdict import judge
from pytest_hwmatrix._smoke import speed
from pytest_hwmatrix._smoke.local import conclude, unable
from pytest_hwmatrix._smoke.results import SmokeRank, SmokeRun
from pytest_hwmatrix._smoke.trial import Trial, TrialResult
from pytest_hwmatrix._torch.exchange import Exchange

# Beyond the timeout, for a process to stop its rank and post its result.
_ALLOWANCE = 15.0


def common_backends(exchange: Exchange, own: Sequence[str], timeout: float) -> list[str]:
    """Those of any node, so that a node without its GPUs fails instead of being left out."""
    return list(dict.fromkeys(name for names in exchange.gather("smoke", own, timeout) for name in names or ()))


def cluster_smoke_test(exchange: Exchange, inventory: Inventory, backend: str, timeout: float) -> SmokeRun:
    job, topic = exchange.job, exchange.new_topic(f"smoke/{backend}")
    verdict = judge(Needs(world_size=job.local_world_size), backend, inventory)
    devices = inventory.backend(backend).devices
    sizes = speed.message_sizes(backend, devices, real=inventory.evidence == "real")
    states = exchange.gather(f"{topic}/ready", [verdict.category, verdict.reason, sizes], timeout + _ALLOWANCE)
    reasons = [(rank, state or ["broken", "it did not answer"]) for rank, state in enumerate(states)]
    reasons = [(rank, state) for rank, state in reasons if state[0] is not None]
    if reasons:
        rank, (category, reason, *_) = reasons[0]
        partly = len(reasons) < job.world_size
        lack = verdict._replace(category="broken" if partly else category, reason=f"rank {rank}: {reason}")
        return unable(inventory, backend, lack)
    trial = Trial(inventory, backend, timeout, min((state[2] for state in states), key=len))
    own = trial.run_in_cluster(
        job,
        verdict.devices[job.local_rank],
        f"{exchange.prefix}/{topic}/group",
        lambda: bool(exchange.peek(f"{topic}/failed")),
    )
    if own.ranks[0].problem:
        exchange.post(f"{topic}/failed", True)
    results = exchange.gather(f"{topic}/result", encode(own.ranks[0]), timeout + _ALLOWANCE)
    ranks = tuple(
        decode(SmokeRank, result) if result else SmokeRank(rank=rank, device=backend, problem="gave no result")
        for rank, result in enumerate(results)
    )
    run = conclude(trial, TrialResult(ranks, own.log))
    return dataclasses.replace(run, notes=(*run.notes, "started by torchrun"))
