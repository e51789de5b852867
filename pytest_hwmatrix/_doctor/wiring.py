"""The links between cards, and to the host."""

import itertools
from collections.abc import Iterator

from pytest_hwmatrix._doctor.model import (
    Finding,
    Observations,
    could_not_run,
    name_cards,
    not_applicable,
    ok,
    without_nvml,
    worst_of,
)
from pytest_hwmatrix._model.backends import NVIDIA
from pytest_hwmatrix._model.inventory import FAST_LINKS, Inventory
from pytest_hwmatrix._model.words import count_of
from pytest_hwmatrix._select.groups import largest_group

_PAIRS_SHOWN = 16
# GB10 has no PCIe link to its GPU, and reports a meaningless x1.
_NO_PCIE = ("12.1",)
_PEER_REMEDY = "Reseat the bridge, or restart the fabric manager; `nvidia-smi topo -p2p n` shows each pair."
_FABRIC_REMEDY = (
    "Start nvidia-fabricmanager, in the same version as the driver, and wait until it has trained the links."
)


def groups(seen: Observations) -> Finding:
    """Never a warning: bridged pairs, meshes and plain PCIe are all as their builders meant them."""
    links = seen.inventory.links
    if not links:
        return not_applicable("there is no pair of cards")
    if all(link.kind == "unknown" for link in links):
        return could_not_run("the kind of link between these cards can't be read")
    fast = {link.cards for link in links if link.kind in FAST_LINKS}
    if not fast:
        return ok("the cards have no working NVLink, XGMI or HCCS, and talk over PCIe")
    remaining, found = sorted({card for pair in fast for card in pair}), []
    while len(group := largest_group(remaining, lambda one, other: (one, other) in fast)) > 1:
        found.append("[" + ", ".join(map(str, group)) + "]")
        remaining = [card for card in remaining if card not in group]
    name = " and ".join(sorted({FAST_LINKS[link.kind] for link in links if link.kind in FAST_LINKS}))
    slow = [link.cards for link in links if link.kind not in FAST_LINKS]
    outside = f"; pairs without it: {_some_pairs(slow)}" if slow else ""
    return ok(f"{name} joins every pair of cards in {' and '.join(found)}{outside}")


def link_count(seen: Observations) -> Finding:
    cards = {number: card for number, card in seen.nvidia_cards().items() if card.nvlinks is not None and not card.mig}
    switched = any(link.switched for link in seen.inventory.links)
    remedy = "Fit or reseat the bridge or the card; `nvidia-smi nvlink -s` shows each link."
    findings = []
    for number, card in cards.items():
        peers = [other.nvlinks or 0 for other in cards.values() if other.name == card.name]
        # A bridge joins two cards, so an odd one out has to go without.
        odd_one_out = card.nvlinks == 0 and peers.count(0) == 1 and len(peers) % 2 == 1 and not switched
        if (card.nvlinks or 0) < max(peers) and not odd_one_out:
            found = f"card {number} has {count_of(card.nvlinks or 0, 'NVLink')} up, where its peers have {max(peers)}"
            findings.append(Finding("warning", found, remedy))
    in_use = any(card.nvlinks for card in cards.values())
    fine = ok("no card has fewer NVLinks than its peers") if in_use else not_applicable("no NVLink is up")
    return without_nvml(seen) or worst_of(findings, fine)


def peer_access(seen: Observations) -> Finding:
    links, findings = seen.inventory.links, []
    if off := [link for link in links if link.problem and "peer access" in link.problem]:
        pairs = _some_pairs([link.cards for link in off])
        findings.append(Finding("failed", f"cards {pairs}: {off[0].problem}", _PEER_REMEDY))
    for name in seen.accelerators():
        findings += _peer_access_in_torch(seen.inventory, name)
    if any(link.kind == "nvlink" for link in links):
        return worst_of(findings, ok("NVML reports peer access on every NVLink"))
    return worst_of(findings, not_applicable("there is no pair to ask about"))


def _peer_access_in_torch(inventory: Inventory, name: str) -> Iterator[Finding]:
    backend = inventory.backend(name)
    pairs = list(itertools.combinations(backend.devices, 2))
    if not pairs:
        return
    if backend.peers is None:
        yield could_not_run(f"torch can't tell peer access on {name}")
        return
    without = [(one, other) for one, other in pairs if (one.index, other.index) not in backend.peers]
    if linked := [link.cards for pair in without if (link := inventory.link(*pair)) and link.kind in FAST_LINKS]:
        found = f"cards {_some_pairs(linked)}: the links are up, but torch has no peer access"
        yield Finding("failed", found, _PEER_REMEDY)
    yield ok(f"{name}: {len(pairs) - len(without)} of {count_of(len(pairs), 'pair')} have peer access")


def _some_pairs(pairs: list[tuple[int, int]]) -> str:
    shown = ", ".join(f"{one}-{other}" for one, other in pairs[:_PAIRS_SHOWN])
    return f"{shown} ..." if len(pairs) > _PAIRS_SHOWN else shown


def fabric(seen: Observations) -> Finding:
    states = {number: card.fabric for number, card in seen.nvidia_cards().items() if card.fabric}
    if stalled := {number: state for number, state in states.items() if state != "ready"}:
        return Finding(
            "failed",
            f"the switch fabric is not ready for {name_cards(stalled)} ({min(stalled.values())})",
            _FABRIC_REMEDY,
        )
    # An A100 can't be asked, so only a failed start of CUDA shows it.
    if "system not yet initialized" in (seen.inventory.backend(NVIDIA).reason or ""):
        return Finding("failed", "CUDA says that the system is not yet initialized (error 802)", _FABRIC_REMEDY)
    return without_nvml(seen) or (
        ok("the switch fabric is ready") if states else not_applicable("the cards report no fabric")
    )


def pcie_width(seen: Observations) -> Finding:
    """The generation is no sign: an idle card drops to generation 1, and keeps its width."""
    widths = {
        number: (card.pcie_width, card.pcie_max_width)
        for number, card in seen.nvidia_cards().items()
        if card.pcie_width and card.pcie_max_width and card.arch not in _NO_PCIE
    }
    remedy = "Move the card to a wider slot, or check its riser and the slot's bifurcation in the firmware."
    findings = [
        Finding("warning", f"card {number} has a PCIe link of x{width}, and can do x{most}", remedy)
        for number, (width, most) in widths.items()
        if width < most
    ]
    fine = ok("every PCIe link has its full width") if widths else could_not_run("the cards do not report their width")
    return without_nvml(seen) or worst_of(findings, fine)
