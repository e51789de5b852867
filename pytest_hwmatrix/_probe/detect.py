"""The inventory of this machine, from the cache or from a new probe."""

import os
from pathlib import Path

from pytest_hwmatrix._model.backends import SIMULATION_VARIABLE
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._probe import cache
from pytest_hwmatrix._probe.fingerprint import fingerprint
from pytest_hwmatrix._settings import Settings

# Beyond the deadline, the time that the process whose turn it is may need to stop its children.
CLEAN_UP_ALLOWANCE = 15.0


def detect(settings: Settings, *, refresh: bool = False) -> Inventory:
    if os.environ.get(SIMULATION_VARIABLE):
        return probe(settings)
    folder = cache_folder(settings)

    def probe_and_tidy() -> Inventory:
        cache.remove_expired(folder)
        return probe(settings)

    return cache.read_or_probe(
        folder / f"inventory-{fingerprint(settings.extra_backends)}.json",
        probe_and_tidy,
        timeout=settings.probe_timeout + CLEAN_UP_ALLOWANCE,
        refresh=refresh or settings.refresh,
        keep=is_cacheable,
    )


def probe(settings: Settings) -> Inventory:
    from pytest_hwmatrix._model.simulation import active_simulation
    from pytest_hwmatrix._probe.assemble import assemble
    from pytest_hwmatrix._probe.gather import gather

    return assemble(gather(settings.probe_timeout, settings.extra_backends), active_simulation())


def is_cacheable(inventory: Inventory) -> bool:
    """Faults are never cached: they may pass, and someone may be repairing them right now."""
    return not (
        inventory.evidence != "real"
        or any(backend.status == "broken" or backend.faulty for backend in inventory.backends.values())
        or any(source.state in ("failed", "mismatch") for source in inventory.sources.values())
        or any(card.problem for card in inventory.cards)
        or any(link.problem for link in inventory.links)
    )


def cache_folder(settings: Settings) -> Path:
    if settings.cache_dir:
        return Path(settings.cache_dir)
    import platformdirs

    return platformdirs.user_cache_path("pytest-hwmatrix", appauthor=False)
