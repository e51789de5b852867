"""Seeds a simulated device's default generators as a real runtime does: at random, in each process."""

from collections.abc import Callable, Sequence
from typing import Any

from pytest_hwmatrix._system import call_in_each_fork


def seed_at_random(generators: Sequence[Any], is_in_bad_fork: Callable[[], bool]) -> None:
    """Seed them now, and again in each fork. A seed that the user has set is kept, as by a runtime that starts late."""
    drawn = [generator.seed() for generator in generators]

    def seed_again() -> None:
        if is_in_bad_fork():  # it can't use the device, and a thread of its parent may have held a generator's lock
            return
        for index, generator in enumerate(generators):
            if generator.initial_seed() == drawn[index]:
                drawn[index] = generator.seed()

    call_in_each_fork(seed_again)
