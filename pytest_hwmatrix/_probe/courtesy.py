"""The probe uses every card for a moment. It must not take one from another run's test, or call it faulty for that."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from pytest_hwmatrix._lease.claims import Claim, card_key, describe_holder, key_of_identity
from pytest_hwmatrix._lease.queue import LeaseTimeoutError, Queue, lock_folder
from pytest_hwmatrix._model.backends import NVIDIA
from pytest_hwmatrix._model.inventory import Card, Inventory
from pytest_hwmatrix._model.masks import innermost_mask
from pytest_hwmatrix._settings import Settings
from pytest_hwmatrix._vendors.cuda import cuda_visible


def exclusive_cards(cards: Sequence[Card]) -> list[str]:
    """Of those that the mask leaves."""
    positions = cuda_visible(innermost_mask(NVIDIA, os.environ), [card.uuid for card in cards])
    visible = [cards[position] for position in positions if position is not None]
    return [key_of_identity(NVIDIA, card.uuid) for card in visible if card.uuid and card.compute_mode == "exclusive"]


def busy_cards(inventory: Inventory) -> list[str]:
    return [
        card_key(inventory, name, device)
        for name, backend in inventory.backends.items()
        for device in backend.faulty
        if device.busy
    ]


@contextlib.contextmanager
def leased(cards: Iterable[str], settings: Settings, timeout: float, say: Callable[[str], None]) -> Iterator[bool]:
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
