import pytest
from hypothesis import given
from hypothesis import strategies as st

from inventories import real, with_device
from pytest_hwmatrix._lease import Claim, blockers, card_key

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
