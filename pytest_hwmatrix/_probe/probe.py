"""A new probe. It uses every card for a moment, so it must not take one from another run's test, or call it faulty."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from pytest_hwmatrix._lease import (
    Claim,
    LeaseTimeoutError,
    Queue,
    card_key,
    describe_holder,
    key_of_identity,
    lock_folder,
)
from pytest_hwmatrix._model.backends import NVIDIA
from pytest_hwmatrix._model.inventory import Card, Inventory
from pytest_hwmatrix._model.masks import innermost_mask
from pytest_hwmatrix._probe.assemble import assemble
from pytest_hwmatrix._probe.gather import check_again, gather
from pytest_hwmatrix._settings import Settings
from pytest_hwmatrix._vendors.cuda import cuda_visible

_SHORT_WAIT = 5.0


def _exclusive_cards(cards: Sequence[Card]) -> list[str]:
    """Of those that the mask leaves."""
    positions = cuda_visible(innermost_mask(NVIDIA, os.environ), [card.uuid for card in cards])
    visible = [cards[position] for position in positions if position is not None]
    return [key_of_identity(NVIDIA, card.uuid) for card in visible if card.uuid and card.compute_mode == "exclusive"]


def _busy_cards(inventory: Inventory) -> list[str]:
    return [
        card_key(inventory, name, device)
        for name, backend in inventory.backends.items()
        for device in backend.faulty
        if device.busy
    ]


@contextlib.contextmanager
def _leased(cards: Iterable[str], settings: Settings, timeout: float, say: Callable[[str], None]) -> Iterator[bool]:
    """Yields False if another process still has one of them. A probe then finds that card busy."""
    claim, is_ours = Claim(cards=tuple(cards), exclusive=True, holder=describe_holder()), True
    with contextlib.ExitStack() as undo:
        if claim.cards:
            try:
                with contextlib.suppress(OSError, NotImplementedError):  # then no test holds a lease there either
                    queue = Queue(lock_folder(settings.lock_dir), follow_link=settings.lock_dir is not None)
                    undo.callback(queue.close)
                    queue.acquire(claim, timeout, lambda who: say(f"the hardware probe waits for {who}"))
            except LeaseTimeoutError:
                is_ours = False
        yield is_ours


def have_stopped_working(
    settings: Settings, inventory: Inventory, backend: str, indices: Sequence[int], *, has_lease: bool
) -> bool:
    """Whether a child finds a fault in these devices of a cached inventory. A card that is busy has none."""
    devices = [device for device in inventory.backend(backend).devices if device.index in indices]
    needs_lease = inventory.is_exclusive(backend) and not has_lease
    cards = [card_key(inventory, backend, device) for device in devices if needs_lease]
    with _leased(cards, settings, _SHORT_WAIT, lambda _: None) as is_ours:
        faulty = check_again(inventory, backend, indices, settings.probe_timeout) if is_ours else []
    return any(not device.busy for device in faulty)


def probe_in_turn(settings: Settings, cards: Sequence[Card], say: Callable[[str], None] | None) -> Inventory:
    wait = (settings.lock_timeout, say) if say else (min(settings.lock_timeout, _SHORT_WAIT), lambda _: None)
    exclusive = _exclusive_cards(cards)
    with _leased(exclusive, settings, *wait):
        inventory = _probe(settings)
    busy = _busy_cards(inventory)
    if set(busy) <= set(exclusive):
        return inventory
    with _leased({*busy, *exclusive}, settings, *wait):
        return _probe(settings)


def _probe(settings: Settings) -> Inventory:
    return assemble(gather(settings.probe_timeout, settings.extra_backends))
