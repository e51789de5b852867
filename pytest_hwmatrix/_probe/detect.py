"""The inventory of this machine, from the cache or from a new probe."""

import os
from collections.abc import Callable
from pathlib import Path

from pytest_hwmatrix._model.backends import NVIDIA, SIMULATION_VARIABLE
from pytest_hwmatrix._model.codec import decode
from pytest_hwmatrix._model.inventory import Card, Inventory
from pytest_hwmatrix._probe import cache, sysfs
from pytest_hwmatrix._probe.fingerprint import fingerprint
from pytest_hwmatrix._settings import Settings

# Beyond the deadline, the time that the process whose turn it is may need to stop its children.
CLEAN_UP_ALLOWANCE = 15.0
_SHORT_WAIT = 5.0
_MODES_TIMEOUT = 20.0


def detect(settings: Settings, *, refresh: bool = False, say: Callable[[str], None] | None = None) -> Inventory:
    """A caller that can `say` why nothing happens waits for cards as long as a test would. Others hardly wait."""
    if os.environ.get(SIMULATION_VARIABLE):
        return _probe(settings)
    folder, cards = cache_folder(settings), _modes_now(settings.probe_timeout)

    def probe_and_tidy() -> Inventory:
        from pytest_hwmatrix._probe import courtesy

        cache.remove_expired(folder)
        wait = (settings.lock_timeout, say) if say else (min(settings.lock_timeout, _SHORT_WAIT), lambda _: None)
        exclusive = courtesy.exclusive_cards(cards)
        with courtesy.leased(exclusive, settings, *wait):
            inventory = _probe(settings)
        busy = courtesy.busy_cards(inventory)
        if set(busy) <= set(exclusive):
            return inventory
        with courtesy.leased({*busy, *exclusive}, settings, *wait):
            return _probe(settings)

    return cache.read_or_probe(
        folder / f"inventory-{fingerprint(settings.extra_backends, cards)}.json",
        probe_and_tidy,
        timeout=settings.probe_timeout + CLEAN_UP_ALLOWANCE,
        refresh=refresh or settings.refresh,
        keep=is_cacheable,
    )


def _modes_now(timeout: float) -> tuple[Card, ...]:
    """NVIDIA's compute mode and MIG mode can change at any time, and only NVML shows them."""
    if NVIDIA not in sysfs.device_nodes():
        return ()
    from pytest_hwmatrix._process.child import ask
    from pytest_hwmatrix._process.environment import quiet_environment

    answer = ask("pytest_hwmatrix._probe.read_nvml:modes", None, quiet_environment(), min(timeout, _MODES_TIMEOUT))
    return tuple(decode(Card, card) for card in answer["cards"]) if answer else ()


def _probe(settings: Settings) -> Inventory:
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
