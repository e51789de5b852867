"""Runs a new probe under leases, so that it takes no card from another run."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from pytest_hwmatrix import _lease
from pytest_hwmatrix._model.backends import NVIDIA
from pytest_hwmatrix._model.inventory import Card, Inventory
from pytest_hwmatrix._model.masks import innermost_mask
from pytest_hwmatrix._probe.assemble import assemble
from pytest_hwmatrix._probe.gather import gather
from pytest_hwmatrix._probe.survey import Survey
from pytest_hwmatrix._settings import Settings
from pytest_hwmatrix._vendors.nvidia import cuda_visible

# A caller that can't tell the user why nothing happens waits only this many seconds for cards.
_SHORT_WAIT = 5.0


def _exclusive_cards(cards: Sequence[Card]) -> list[str]:
    """Return the lease keys of the cards in exclusive compute mode, among those that the mask leaves."""
    positions = cuda_visible(innermost_mask(NVIDIA, os.environ), [card.uuid for card in cards])
    visible = [cards[position] for position in positions if position is not None]
    exclusive = [card.uuid for card in visible if card.compute_mode == "exclusive"]
    return [_lease.key_of_identity(NVIDIA, uuid) for uuid in exclusive if uuid]


def _busy_cards(inventory: Inventory) -> list[str]:
    """Return the lease keys of the cards that a probe has found busy."""
    return [
        _lease.card_key(inventory, name, device)
        for name, backend in inventory.backends.items()
        for device in backend.faulty
        if device.busy
    ]


@contextlib.contextmanager
def leased_for_probe(
    claim: _lease.Claim, settings: Settings, timeout: float, notify: Callable[[str], None] = lambda _: None
) -> Iterator[bool]:
    """Hold a lease apart from any test's. Yields False if another process still has the cards after `timeout`."""
    is_ours = True
    with contextlib.ExitStack() as undo:
        try:
            if claim.cards:
                queue = _lease.Queue(_lease.lock_folder(settings.lock_dir), follow_link=settings.lock_dir is not None)
                undo.callback(queue.close)
                queue.acquire(claim, timeout, notify)
        except _lease.LeaseTimeoutError:
            is_ours = False
        except (OSError, NotImplementedError):
            pass  # in an unusable folder, no test holds a lease either
        yield is_ours


@contextlib.contextmanager
def _leased(cards: Iterable[str], settings: Settings, say: Callable[[str], None] | None) -> Iterator[None]:
    """Hold these cards alone, if they come free in time. Otherwise the probe finds them busy."""
    claim = _lease.Claim(cards=tuple(cards), exclusive=True, holder=_lease.describe_holder())
    timeout = settings.lock_timeout if say else min(settings.lock_timeout, _SHORT_WAIT)

    def notify(holders: str) -> None:
        if say is not None:
            say(f"the hardware probe waits for {holders}")

    with leased_for_probe(claim, settings, timeout, notify):
        yield


def probe_in_turn(settings: Settings, cards: Sequence[Card], say: Callable[[str], None] | None) -> Survey:
    """Probe, after waiting for the cards that only one process can use, and again for any that were busy."""
    exclusive = _exclusive_cards(cards)
    with _leased(exclusive, settings, say):
        survey = assemble(gather(settings.probe_timeout, settings.extra_backends))
    busy = _busy_cards(survey.inventory)
    if set(busy) <= set(exclusive):
        return survey
    with _leased({*busy, *exclusive}, settings, say):
        return assemble(gather(settings.probe_timeout, settings.extra_backends))
