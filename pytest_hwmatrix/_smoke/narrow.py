"""After a hang or wrong data: which pairs of devices fail, and whether peer-to-peer is to blame."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence

from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._model.words import count_of, listed
from pytest_hwmatrix._select.verdict import judge
from pytest_hwmatrix._smoke.results import SmokeRun
from pytest_hwmatrix._smoke.trial import Trial

#: All the further trials together get this many times the smoke test's own timeout.
BUDGET_FACTOR = 3
# A trial that has no more time than this to start its ranks would fail for that reason alone.
_TRIAL_LIMIT = 45.0
_P2P_REMEDY = (
    "Peer-to-peer transfers are at fault. Set NCCL_P2P_DISABLE=1 for now; for a cure, switch ACS and the IOMMU "
    "off for these cards (`lspci -vvv` shows `SrcValid+` under ACSCtl), or update the driver."
)


def is_worth_narrowing(run: SmokeRun) -> bool:
    in_transfer = all(rank.phase != "start-up" for rank in run.ranks)
    endings = {rank.ending for rank in run.ranks}
    hang = not endings & {"raised", "died"}
    return run.status == "failed" and run.world_size > 1 and in_transfer and (hang or "wrong data" in endings)


def narrow(run: SmokeRun, trial: Trial, devices: Sequence[int], progress: Callable[[str], None]) -> SmokeRun:
    deadline = time.monotonic() + BUDGET_FACTOR * trial.timeout
    trial = trial._replace(sizes=(), timeout=min(trial.timeout, _TRIAL_LIMIT))
    notes = list(run.notes)
    if run.collective == "nccl":
        progress("trying again with peer-to-peer off")
        cured = trial._replace(variables={"NCCL_P2P_DISABLE": "1"}).run(devices).passed
        notes.append(f"with NCCL_P2P_DISABLE=1 it {'passes' if cured else 'fails too'}")
        run = dataclasses.replace(run, cured_without_p2p=cured, remedy=_P2P_REMEDY if cured else run.remedy)
    suspects = {rank.rank for rank in run.ranks if rank.ending in ("wrong data", "stuck")}
    # On `cpu` every pair is the same pair.
    can_try_pairs = run.backend != "cpu" and judge(Needs(world_size=2), run.backend, trial.inventory).devices
    pairs = list(itertools.combinations(range(len(devices)), 2)) if can_try_pairs else []
    pairs.sort(key=lambda pair: -len(suspects.intersection(pair)))
    failing: list[tuple[str, str]] = []
    for tried, (one, other) in enumerate(pairs):
        names = (run.ranks[one].device, run.ranks[other].device)
        if len(pairs) > 1 and time.monotonic() + trial.timeout > deadline:
            notes.append(f"no time was left for {count_of(len(pairs) - tried, 'pair')}; raise --timeout to try them")
            break
        progress(f"trying {names[0]} with {names[1]} alone")
        if len(pairs) == 1 or not trial.run([devices[one], devices[other]]).passed:
            failing.append(names)
    if pairs:
        found = listed("-".join(pair) for pair in sorted(failing))
        notes.append(f"pairs that fail alone: {found}" if failing else "no pair that was tried fails alone")
    return dataclasses.replace(run, failing_pairs=tuple(sorted(failing)) if pairs else None, notes=tuple(notes))
