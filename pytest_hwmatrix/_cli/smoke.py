"""`hwmatrix smoke`."""

from argparse import Namespace

from pytest_hwmatrix._cli.console import print_json, progress
from pytest_hwmatrix._model.backends import check_name, normalise
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._probe.detect import detect
from pytest_hwmatrix._process.torchrun import Torchrun, claim_torchrun
from pytest_hwmatrix._settings import Settings
from pytest_hwmatrix._smoke.local import DEFAULT_TIMEOUT, smoke_test
from pytest_hwmatrix._smoke.results import SCHEMA, SmokeRun
from pytest_hwmatrix._smoke.text import describe

# Each costs a process with its own torch, and the CPU sets no limit of its own.
_MOST_RANKS = 256


def run(options: Namespace, settings: Settings) -> int:
    job, timeout = claim_torchrun(), options.timeout or DEFAULT_TIMEOUT
    if options.ranks is not None:
        _check_ranks(options.ranks, job)
    with progress() as show:
        show("probing")
        inventory = detect(settings)
        chosen = list(settings.backends) if options.backend is None else [normalise(options.backend)]
        backends = chosen or inventory.present()
        for name in backends:
            check_name(name, [*inventory.backends, *settings.extra_backends])
        if job is None:
            runs = [
                smoke_test(inventory, name, ranks=options.ranks, timeout=timeout, progress=show) for name in backends
            ]
        else:
            runs = _run_in_cluster(job, inventory, backends, timeout, settings.probe_timeout)
    if job is None or job.rank == 0:
        if options.json:
            print_json({"schema": SCHEMA, "evidence": inventory.evidence, "runs": runs})
        else:
            label = "" if inventory.evidence == "real" else f"({inventory.evidence}) "
            print(*(label + describe(run) for run in runs), sep="\n")
    statuses = {run.status for run in runs}
    return int("failed" in statuses or "passed" not in statuses)


def _check_ranks(ranks: int, job: Torchrun | None) -> None:
    refusal = f"--ranks={ranks}: the number of ranks"
    if job is None and ranks > _MOST_RANKS:
        raise InputError(f"{refusal} is at most {_MOST_RANKS}.")
    if job is not None and ranks != job.world_size:
        raise InputError(f"{refusal} is torchrun's to choose, and it has started {job.world_size}.")


def _run_in_cluster(
    job: Torchrun, inventory: Inventory, backends: list[str], timeout: float, probe_timeout: float
) -> list[SmokeRun]:
    from pytest_hwmatrix._smoke.cluster import cluster_smoke_test, common_backends
    from pytest_hwmatrix._torch.exchange import Exchange

    exchange = Exchange(job, timeout + probe_timeout)  # another node may still be probing
    try:
        names = common_backends(exchange, backends, timeout + probe_timeout)
        return [cluster_smoke_test(exchange, inventory, name, timeout) for name in names]
    finally:
        exchange.leave(timeout)
