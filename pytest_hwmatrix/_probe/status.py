"""Why torch has counted no device of a backend, and which of three states that leaves its hardware in.

The states are tried in order, and the first that fits applies.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from pytest_hwmatrix._model.backends import BUILT_IN, spec_of
from pytest_hwmatrix._model.inventory import Card, Source, known_to_driver
from pytest_hwmatrix._model.masks import MANY, describe_masks, hides_all_on_purpose, masks_in_force
from pytest_hwmatrix._model.words import are_present, listed
from pytest_hwmatrix._probe.readings import Readings
from pytest_hwmatrix._vendors.lookup import vendor_of


class State(enum.Enum):
    """The state of hardware that torch can't use."""

    #: There is none, or it is not this run's. It is absent everywhere.
    NOT_OURS = enum.auto()
    #: It is broken where it was meant to be used, and otherwise absent.
    NEVER_SET_UP = enum.auto()
    #: It is broken everywhere.
    FAILED = enum.auto()


class Explanation(NamedTuple):
    """What has become of a backend that has no usable device."""

    state: State
    reason: str
    #: How to set up hardware that never was, as the start of a sentence.
    remedy: str = ""


def explain_no_devices(backend: str, readings: Readings, cards: Sequence[Card]) -> Explanation:
    """Explain a backend of which torch has counted no device. `cards` are its vendor's."""
    hardware = _Hardware(backend, readings, cards)
    if not hardware.exists:
        return hardware.explain_absence()
    reason = hardware.why_not_ours()
    if reason:
        return Explanation(State.NOT_OURS, reason)
    missing_setup = hardware.explain_missing_setup()
    if missing_setup is None:
        return Explanation(State.FAILED, hardware.why_failed())
    if _has_another_accelerator(readings):  # another vendor's card is there for something else
        return Explanation(State.NOT_OURS, missing_setup.reason)
    return missing_setup


def _has_another_accelerator(readings: Readings) -> bool:
    others = [reading for name, reading in readings.backends.items() if name != "cpu"]
    return any(device.problem is None for reading in others for device in reading.devices.values())


class _Hardware:
    """What the readings show of one backend's cards, its driver and its package."""

    def __init__(self, backend: str, readings: Readings, cards: Sequence[Card]) -> None:
        """Pick this backend's facts from the readings. `cards` are all of its vendor's."""
        self._backend = backend
        self._readings = readings
        self._spec = spec_of(backend)
        self._vendor = vendor_of(backend)
        self._all_cards = cards
        #: The cards that the host has not set aside for a virtual machine.
        self._cards = [card for card in cards if not self._vendor.is_passed_through(card)]
        #: None if this torch has neither the backend's package nor its build.
        self._reading = readings.backends.get(backend)
        self._masks = masks_in_force(backend, readings.masks)
        management = readings.management.get(self._spec.manager or "")
        self._manager = management.source if management else Source(state="missing")
        self._manager_failure = self._vendor.manager_failure(self._manager)
        # Some nodes are shared with other hardware, and say something only beside a card.
        self._has_nodes = backend in readings.nodes and (bool(cards) or self._vendor.nodes_are_its_own())
        self._count_by_nodes = self._vendor.count_cards_by_nodes(readings.nodes.get(backend, 0))

    @property
    def exists(self) -> bool:
        """Whether there is any sign of such hardware."""
        return bool(self._all_cards or self._has_nodes or self._manager_failure)

    def explain_absence(self) -> Explanation:
        """Explain a backend without any sign of its hardware. Its package can still fail."""
        reading = self._reading
        if self._readings.torch_failure:
            is_needed = self._backend == "cpu" or reading is not None
            return Explanation(State.FAILED if is_needed else State.NOT_OURS, self._readings.torch_failure)
        if reading is None:
            return Explanation(State.NOT_OURS, self._describe_missing_package())
        if reading.failure:
            return Explanation(State.FAILED, reading.failure)
        none_found = f"no {self._spec.hardware} was found"
        if reading.import_error:
            if self._spec.pci_ids and self._readings.has_pci_bus:
                return Explanation(State.NOT_OURS, f"{none_found}, and {self._describe_import_error()}")
            return Explanation(State.FAILED, self._describe_import_error())  # its hardware may be there, unseen
        if reading.error and self._backend not in BUILT_IN:
            return Explanation(State.NOT_OURS, f"{none_found}: {reading.error}")
        return Explanation(State.NOT_OURS, none_found)

    def why_not_ours(self) -> str | None:
        """Say what keeps the hardware from this run, if anything does."""
        if hides_all_on_purpose(self._masks):
            return f"{self._describe_presence()}, but masked by {describe_masks(self._masks)}"
        on_bus = f"{self._describe_presence()} on the PCI bus"
        if self._all_cards and not self._cards:
            return f"{on_bus}, but bound to {self._all_cards[0].kernel_driver}, for a virtual machine"
        if self._backend in self._readings.withheld:
            if self._has_lost_its_devices():
                return None
            return f"{on_bus}, but this job's device rules allow none"
        if self._is_kept_from_container():
            return f"{on_bus}, but none was passed to this container (no node under /dev)"
        only_draws = self._vendor.only_draws(self._cards, self._readings.own_graphics)
        reading = self._reading
        if reading is None:
            return self._describe_without_package() if only_draws else None
        if self._cards and only_draws:
            return f"{self._describe_presence()}, but only as the processor's own graphics, which torch does not count"
        excuse = self._vendor.why_nothing_registered()
        if not reading.registered and excuse:
            return f"{self._describe_presence()}, but {excuse}"
        return None

    def explain_missing_setup(self) -> Explanation | None:
        """Say what was never installed or allowed, if anything."""

        def missing(finding: str, remedy: str) -> Explanation:
            return Explanation(State.NEVER_SET_UP, f"{self._describe_presence()}, but {finding}", remedy)

        if self._readings.torch_failure:
            return None
        if self._reading is None:
            return Explanation(State.NEVER_SET_UP, self._describe_without_package(), f"Install {self._spec.package}")
        if self._lacks_driver():
            other_drivers = sorted({card.kernel_driver for card in self._cards if card.kernel_driver})
            if other_drivers:
                finding = f"bound to {listed(other_drivers)}, which torch can't use"
            else:
                finding = "the kernel driver is not loaded"
            return missing(finding, "Install the vendor's driver")
        if self._backend in self._readings.forbidden:
            return missing("this user may not open its nodes under /dev", "Add the user to the group that owns them")
        lack = self._vendor.lack_of_driver(self._manager, self._readings.all_versions())
        if lack is not None:
            return missing(lack.finding, lack.remedy)
        if not self._shows_cards() and self._backend not in self._readings.withheld:
            return missing("the driver has made no node under /dev", "Read `dmesg`, and reinstall the driver")
        return None

    def why_failed(self) -> str:
        """Say how hardware has failed that is this run's, and is set up."""
        if self._readings.torch_failure:
            return self._readings.torch_failure
        assert self._reading is not None
        if self._reading.failure:
            return self._reading.failure
        if self._reading.import_error:
            return self._describe_import_error()
        if self._backend in self._readings.withheld:
            detail = f" ({self._manager_failure})" if self._manager_failure else ""
            finding = f"this container has lost access to them{detail}"
            return f"{self._describe_presence()}, but {finding}. Restart the container"
        if self._masks and not self._count_left_by_masks():
            remedy = "List cards that are there, each once, or set it to -1 to hide them all"
            return f"{self._describe_presence()}, but {describe_masks(self._masks)} selects none of them. {remedy}"
        finding = self._vendor.why_none_starts(self._cards, self._manager) or "torch finds none"
        runtime_says = f": {self._reading.error}" if self._reading.error else ""
        return f"{self._describe_presence()}, but {finding}{runtime_says}"

    def _is_kept_from_container(self) -> bool:
        """Whether this is a container without these cards.

        The bus shows all the host's cards, also in a container that was given none.
        """
        if self._shows_cards():
            return False
        if self._readings.in_container:
            return True
        if self._readings.dev_filesystem == "devtmpfs":
            return False
        # Not every container leaves a mark. But where the whole driver is installed, a host has the nodes.
        return not (self._lacks_driver() or self._vendor.lack_of_driver(self._manager, {}))

    def _shows_cards(self) -> bool:
        """Whether anything but the bus shows this process a card."""
        return bool(self._has_nodes or known_to_driver(self._cards) or self._manager_failure)

    def _has_lost_its_devices(self) -> bool:
        """Whether nodes that device rules now deny were once this container's."""
        # A scheduler leaves the management library working, and a container's own /dev has only what it was given.
        has_failed = self._manager_failure is not None and self._manager.state == "failed"
        return has_failed or (self._readings.in_container and self._readings.dev_filesystem == "tmpfs")

    def _lacks_driver(self) -> bool:
        """Whether no card is bound to a kernel driver through which torch can compute."""
        if not self._cards or known_to_driver(self._cards):
            return False
        return all(card.kernel_driver in (None, *self._vendor.display_drivers) for card in self._cards)

    def _count_left_by_masks(self) -> int:
        """Count the cards that this process was given, and that its masks leave."""
        uuids = [card.uuid for card in known_to_driver(self._cards)]
        if uuids:
            count = self._vendor.count_visible(self._readings.masks, uuids)
            if count is not None:
                return count
        given = self._count_by_nodes or len(self._cards) or MANY
        return len(self._vendor.left_by_masks(self._readings.masks, given))

    def _describe_presence(self) -> str:
        """Say how many cards there are, as in "2 NVIDIA GPUs are present"."""
        count = len(known_to_driver(self._cards) or self._cards or self._all_cards)
        hardware = self._spec.hardware
        return are_present(count, hardware) if count else f"there are signs of a driver for {hardware}s"

    def _describe_missing_package(self) -> str:
        if not self._readings.torch_installed:
            return "torch is not installed"
        if self._backend not in BUILT_IN:
            return f"{self._spec.package} is not installed"
        build = self._readings.build_name()
        article = "an" if build == "XPU" else "a"
        return f"this torch is {article} {build} build"

    def _describe_without_package(self) -> str:
        """Say what is known of the hardware, and that torch has no package or build for it."""
        text = self._describe_missing_package()
        if self._cards or self._count_by_nodes:
            text = f"{self._describe_presence()}, but {text}"
        if self._manager_failure:
            text += f", and {self._manager_failure}"
            if not self._cards:
                text += ", so the cards are unknown"
        return text

    def _describe_import_error(self) -> str:
        assert self._reading is not None
        return f"importing {self._spec.package} raised {self._reading.import_error}"
