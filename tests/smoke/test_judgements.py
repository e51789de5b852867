"""NCCL's log and the measured bandwidth, as pure functions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inventories import real, with_cards
from pytest_hwmatrix._smoke import transport
from pytest_hwmatrix._smoke.outcome import Route, SmokeRank, Timing

PREFIX = "node:10:11 [0] NCCL INFO "
H100 = real("h100x8")


@pytest.mark.parametrize(
    ("line", "ranks", "kind"),
    [
        ("Channel 00 : 0[e000] -> 1[13000] via P2P/IPC/read", (0, 1), "P2P"),
        ("Channel 00 : 0[e000] -> 1[13000] via direct shared memory", (0, 1), "SHM"),
        ("Channel 00/0 : 1[21000] -> 0[1000] via P2P/direct pointer", (1, 0), "P2P"),
        ("Channel 02/0 : 7[7] -> 6[6] via P2P/CUMEM/read", (7, 6), "P2P"),
        ("Channel 02/1 : 0[0] -> 5[5] via P2P/indirect/1[1]", (0, 5), "P2P"),
        ("Channel 00 : 0[0] -> 1[1] via SHM/direct", (0, 1), "SHM"),
        ("Channel 00/0 : 0[0] -> 1[1] [send] via NET/Socket/0", (0, 1), "NET"),
        ("Channel 07/0 : 0[0] -> 2[0] [receive] via NET/IB/3/GDRDMA", (0, 2), "NET"),
    ],
)
def test_routes_in_every_format(line, ranks, kind):
    assert transport.read_routes(PREFIX + line + "\n") == (
        Route(ranks=ranks, kind=kind, detail=line.partition("via ")[2]),
    )


@pytest.mark.parametrize(
    "line", ["Using network Socket", "Channel 00/0 : 0[0] -> 1[1] via WARP/9", "Channel 00/04 : 0 1", ""]
)
def test_lines_that_are_not_known_give_unknown(line):
    assert transport.describe_transport(transport.read_routes(PREFIX + line), set()) == "unknown"


@given(
    st.lists(
        st.tuples(st.integers(0, 71), st.integers(0, 71), st.sampled_from(["P2P", "SHM", "NET"]), st.text(max_size=20))
    )
)
def test_routes_are_found_among_any_noise(entries):
    log = "".join(
        f"{noise}\n{PREFIX}Channel 01/0 : {one}[a] -> {other}[1] via {kind}/x\n" for one, other, kind, noise in entries
    )
    assert {(*route.ranks, route.kind) for route in transport.read_routes(log)} == {entry[:3] for entry in entries}


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("Cuda failure 217 'peer access is not supported between these two devices'", "NCCL_CUMEM_HOST_ENABLE=0"),
        ("P2P is disabled between NVLINK connected GPUs 1 and 0", "reseat"),
        ("Failed to bind NVLink SHARP (NVLS) Multicast memory", "NCCL_NVLS_ENABLE=0"),
        ("Bootstrap : no socket interface found", "NCCL_SOCKET_IFNAME"),
        ("nvmlDeviceGetHandleByIndex(3) failed: Unknown Error", "even unused ones"),
        ("Multiple Ranks are using the same GPU/Partition.", "one GPU"),
    ],
)
def test_known_errors(text, remedy):
    assert remedy in transport.remedy_for(text)
    assert transport.remedy_for(text[:8]) is None


def test_bandwidth_as_nccl_tests_defines_it_from_the_slowest_rank():
    ranks = [SmokeRank(rank=rank, device="cuda", seconds=((10**9, 0.5 if rank else 0.1),)) for rank in range(4)]
    assert transport.timings(ranks) == (Timing(size_bytes=10**9, seconds=0.5, algorithm_bandwidth=2, bus_bandwidth=3),)


@pytest.mark.parametrize(
    ("inventory", "size", "measured", "warns"),
    [
        (H100, 256 << 20, 370, False),
        (H100, 256 << 20, 28, True),
        (H100, 1 << 20, 28, False),
        (with_cards(real("rtx3090x4-bridged"), range(4), pcie_generation=4, pcie_width=16), 256 << 20, 6, False),
        (with_cards(real("rtx3090x4-bridged"), range(4), pcie_generation=4, pcie_width=16), 256 << 20, 1, True),
        (real("rtx4090x2"), 256 << 20, 0.1, False),
    ],
)
def test_only_large_messages_are_held_against_known_wiring(inventory, size, measured, warns):
    expected = transport.expectation(inventory, inventory.backend("cuda").devices)
    timing = Timing(size_bytes=size, seconds=1, algorithm_bandwidth=1, bus_bandwidth=measured)
    assert (transport.bandwidth_warning([timing], expected) is not None) == warns


@pytest.mark.parametrize(
    ("machine", "kind", "path", "warnings"),
    [
        ("h100x8", "P2P", "NVL", 0),
        ("h100x8", "P2P", "PIX", 1),
        ("h100x8", "NET", "NVL", 1),
        ("rtx4090x2", "SHM", "PHB", 0),
    ],
)
def test_p2p_alone_does_not_prove_nvlink(machine, kind, path, warnings):
    paths = transport.read_paths(
        f"{PREFIX}Pattern 4, crossNic 0, nChannels 1, bw 10.0/10.0, type {path}/PIX, sameChannels 1"
    )
    routes = [Route(ranks=(0, 1), kind=kind, detail=kind)]
    assert (
        len(list(transport.transport_warnings(real(machine), real(machine).backend("cuda").devices, routes, paths)))
        == warnings
    )
