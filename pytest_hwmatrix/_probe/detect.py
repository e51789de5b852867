"""The inventory of this machine, from the cache or from a new probe."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_hwmatrix._model.backends import NVIDIA, SIMULATION_VARIABLE
from pytest_hwmatrix._model.codec import decode
from pytest_hwmatrix._model.inventory import Card, Inventory
from pytest_hwmatrix._probe import cache, sysfs
from pytest_hwmatrix._probe.cache import Detected
from pytest_hwmatrix._probe.fingerprint import fingerprint, this_boot
from pytest_hwmatrix._process.scratch import remove_abandoned
from pytest_hwmatrix._settings import Settings

# Beyond the deadline, the time that the process whose turn it is may need to stop its children.
CLEAN_UP_ALLOWANCE = 15.0
_SHORT_WAIT = 5.0
_STATE_TIMEOUT = 20.0


def detect(settings: Settings, *, refresh: bool = False) -> Inventory:
    return look_up(settings, refresh=refresh).inventory


def look_up(settings: Settings, *, refresh: bool = False, say: Callable[[str], None] | None = None) -> Detected:
    """A caller that can `say` why nothing happens waits for cards as long as a test would. Others hardly wait."""
    remove_abandoned()
    if os.environ.get(SIMULATION_VARIABLE):
        return Detected(_probe(settings))
    folder = cache_folder(settings)
    cards, links = _nvml_state(settings.probe_timeout)
    if folder is None:
        return Detected(_as_wanted(_probe_in_turn(settings, cards, say), settings))

    def probe() -> Inventory:
        from pytest_hwmatrix._probe.topology import nvlink_pairs, with_lost_links

        cache.remove_expired(folder)
        inventory = _probe_in_turn(settings, cards, say)
        return with_lost_links(inventory, cache.links_since_boot(folder, this_boot(), nvlink_pairs(inventory)))

    found = cache.read_or_probe(
        folder / f"inventory-{fingerprint(settings.extra_backends, (cards, links))}.json",
        probe,
        timeout=settings.probe_timeout + CLEAN_UP_ALLOWANCE,
        refresh=refresh or settings.refresh,
        keep=lambda inventory: is_cacheable(_as_wanted(inventory, settings)),
    )
    return found._replace(inventory=_as_wanted(found.inventory, settings))


def have_stopped_working(
    settings: Settings, inventory: Inventory, backend: str, indices: Sequence[int], *, has_lease: bool
) -> bool:
    """Whether a child finds a fault in these devices of a cached inventory. A card that is busy has none."""
    from pytest_hwmatrix._lease.claims import card_key
    from pytest_hwmatrix._probe import courtesy
    from pytest_hwmatrix._probe.gather import check_again

    devices = [device for device in inventory.backend(backend).devices if device.index in indices]
    needs_lease = inventory.is_exclusive(backend) and not has_lease
    cards = [card_key(inventory, backend, device) for device in devices if needs_lease]
    with courtesy.leased(cards, settings, _SHORT_WAIT, lambda _: None) as is_ours:
        faulty = check_again(inventory, backend, indices, settings.probe_timeout) if is_ours else []
    return any(not device.busy for device in faulty)


def _as_wanted(inventory: Inventory, settings: Settings) -> Inventory:
    if not settings.backends:
        return inventory
    from pytest_hwmatrix._probe.status import without_left_out

    return without_left_out(inventory, settings.backends)


def _nvml_state(timeout: float) -> tuple[tuple[Card, ...], object]:
    """(the cards' modes, the state of their links), which are part of the cache's key."""
    if NVIDIA not in sysfs.device_nodes():
        return (), None
    from pytest_hwmatrix._process.child import ask
    from pytest_hwmatrix._process.environment import quiet_environment

    target = "pytest_hwmatrix._probe.read_nvml:changeable_state"
    answer = ask(target, None, quiet_environment(), min(timeout, _STATE_TIMEOUT))
    return (tuple(decode(Card, card) for card in answer["cards"]), answer["links"]) if answer else ((), None)


def _probe_in_turn(settings: Settings, cards: Sequence[Card], say: Callable[[str], None] | None) -> Inventory:
    from pytest_hwmatrix._probe import courtesy

    wait = (settings.lock_timeout, say) if say else (min(settings.lock_timeout, _SHORT_WAIT), lambda _: None)
    exclusive = courtesy.exclusive_cards(cards)
    with courtesy.leased(exclusive, settings, *wait):
        inventory = _probe(settings)
    busy = courtesy.busy_cards(inventory)
    if set(busy) <= set(exclusive):
        return inventory
    with courtesy.leased({*busy, *exclusive}, settings, *wait):
        return _probe(settings)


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


def cache_folder(settings: Settings) -> Path | None:
    """None for a user without a home folder, as in a container that runs under an arbitrary id."""
    if settings.cache_dir:
        return Path(settings.cache_dir)
    import platformdirs

    try:
        folder = platformdirs.user_cache_path("pytest-hwmatrix", appauthor=False)
    except RuntimeError:
        return None
    return folder if folder.is_absolute() else None
