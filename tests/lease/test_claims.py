import pytest
from hypothesis import given
from hypothesis import strategies as st

from inventories import real, with_device
from pytest_hwmatrix._lease import Claim, Queued, blockers, card_key, name_simulated_run, passed_over

CARDS = st.sets(st.sampled_from("abcd"), min_size=1).map(lambda cards: tuple(sorted(cards)))
CLAIMS = st.builds(Claim, cards=CARDS, exclusive=st.booleans(), limit=st.sampled_from([None, 1, 2, 3]))


@given(st.lists(CLAIMS | st.integers(0, 9), max_size=40))
def test_no_overbooking_no_deadlock_and_no_overtaking(events):
    """A claim arrives, or a number picks a holder to leave."""
    queue, granted = [], []
    for event in [*events, *[0] * len(events)]:
        if isinstance(event, Claim):
            queue.append([event])
        elif granted:
            leaving = granted[event % len(granted)]
            queue = [entry for entry in queue if entry is not leaving]
        earlier, granted = (
            granted,
            [entry for at, entry in enumerate(queue) if not blockers(entry[0], [e[0] for e in queue[:at]])],
        )
        assert bool(granted) == bool(queue)
        assert {id(entry) for entry in earlier} & {id(entry) for entry in queue} <= {id(entry) for entry in granted}
        for card in "abcd":
            users = [entry for entry in queue if card in entry[0].cards]
            holders = [entry for entry in granted if card in entry[0].cards]
            assert all(len(holders) <= (1 if claim.exclusive else claim.limit or 99) for (claim,) in holders)
            behind_exclusive = [
                entry for at, entry in enumerate(users) if any(other.exclusive for (other,) in users[:at])
            ]
            assert not {id(entry) for entry in behind_exclusive} & {id(entry) for entry in holders}
    assert queue == []


def test_tests_share_a_card_and_other_cards_do_not_matter():
    shared = Claim(cards=("a",), exclusive=False)
    assert blockers(shared, [shared] * 50 + [Claim(cards=("b", "c"), exclusive=True)]) == []


@pytest.mark.parametrize(
    ("machine", "backend", "masks", "uuid", "key"),
    [
        ("h100x8", "cuda", {"CUDA_VISIBLE_DEVICES": "5,4"}, "GPU-AB", "cuda ab"),
        ("ascend910bx8", "npu", {}, None, "npu:1"),
        ("ascend910bx8", "npu", {"ASCEND_RT_VISIBLE_DEVICES": "2,3"}, None, "npu:3"),
        ("ascend910bx8", "npu", {"ASCEND_RT_VISIBLE_DEVICES": "4-7"}, None, "npu:5"),
    ],
)
def test_the_key_names_the_physical_card(machine, backend, masks, uuid, key):
    inventory = with_device(real(machine, masks=masks), backend, 1, uuid=uuid)
    assert card_key(inventory, backend, inventory.backend(backend).devices[1]) == key


def queued(pid, cards, *ancestors, exclusive=True):
    return Queued(Claim(cards=tuple(cards), exclusive=exclusive), pid, frozenset(ancestors))


#: The claims ahead of a process whose ancestors are 1 and 7, and the positions of those that it passes over.
LOANS = {
    "an ancestor's": ([queued(7, "a", 1)], {0}),
    "a stranger's": ([queued(8, "a", 1)], set()),
    "another container's": ([queued(None, "a")], set()),
    "one that waits for the lender": ([queued(7, "a"), queued(8, "ab")], {0, 1}),
    "one that waits for that one": ([queued(7, "a"), queued(8, "ab"), queued(None, "b")], {0, 1, 2}),
    "one on another card": ([queued(7, "a"), queued(8, "b")], {0}),
    "one that came before the lender": ([queued(8, "a"), queued(7, "a")], {1}),
    "one that shares with the lender": ([queued(7, "a", exclusive=False), queued(8, "a", exclusive=False)], {0}),
    "another borrower's": ([queued(7, "a"), queued(9, "a", 7, 1)], {0}),
    "a lender that borrows": ([queued(1, "a"), queued(7, "a", 1)], {0, 1}),
}


@pytest.mark.parametrize(("earlier", "passed"), LOANS.values(), ids=LOANS)
def test_a_borrower_waits_neither_for_its_lender_nor_for_those_who_do(earlier, passed):
    assert passed_over(earlier, frozenset({1, 7})) == passed


JOB = {"TORCHELASTIC_RUN_ID": "none", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "GROUP_RANK": "0"}


@pytest.mark.parametrize(
    ("one", "other", "is_shared"),
    [
        ({}, {}, False),
        (JOB, {}, False),
        (JOB | {"RANK": "0"}, JOB | {"RANK": "1"}, True),
        (JOB, JOB | {"MASTER_PORT": "29501"}, False),
        (JOB, JOB | {"GROUP_RANK": "1"}, False),
    ],
    ids=["two runs", "a job and a run", "two ranks", "two jobs", "two machines of a job"],
)
def test_simulated_cards_are_shared_only_within_a_run(one, other, is_shared):
    inventory = real("h100x8", evidence="simulated")
    device = inventory.backend("cuda").devices[0]
    keys = [card_key(inventory, "cuda", device, name_simulated_run(environment)) for environment in (one, other)]
    assert (keys[0] == keys[1]) == is_shared
