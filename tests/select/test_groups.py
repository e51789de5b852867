import itertools

from hypothesis import given
from hypothesis import strategies as st

from pytest_hwmatrix._select.wiring import largest_group, linked_group

PAIRS = list(itertools.combinations(range(9), 2))


@given(st.lists(st.booleans(), min_size=len(PAIRS), max_size=len(PAIRS)), st.permutations(range(9)), st.integers(1, 9))
def test_against_brute_force(present, order, size):
    links = set(itertools.compress(PAIRS, present))

    def linked(one, other):
        return (min(one, other), max(one, other)) in links

    def groups(size):
        return [
            list(group)
            for group in itertools.combinations(order, size)
            if all(itertools.starmap(linked, itertools.combinations(group, 2)))
        ]

    assert linked_group(order, size, linked) == next(iter(groups(size)), None)
    assert len(largest_group(order, linked)) == max(size for size in range(1, 10) if groups(size))


def test_72_gpus_in_which_plain_backtracking_would_never_end():
    def linked(one, other):
        return one // 2 != other // 2  # 2**36 groups of 36, and none of 37

    assert linked_group(range(72), 37, linked) is None
    assert largest_group(range(72), linked) == list(range(0, 72, 2))
