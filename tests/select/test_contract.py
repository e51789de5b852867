import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inventories import broken, real, with_backend, with_device
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.terms import expected_backends
from pytest_hwmatrix._select.contract import breaches, parse_contract

H100 = real("h100x8")
ONE_OF_EIGHT = with_backend(H100, "cuda", devices=H100.backends["cuda"].devices[:1])


@pytest.mark.parametrize("text", ["cuda", " CUDA >= 8 , nvlink>=8,memory>=80GB,smoke,", "cuda==8,npu==0,cpu", "nvlink"])
def test_met(text):
    assert breaches(parse_contract(text), H100) == []


@pytest.mark.parametrize(
    ("text", "inventory", "found", "cause"),
    [
        (
            "cuda",
            with_backend(H100, "cuda", status="absent", devices=(), reason="this torch is a CPU build"),
            "0 usable",
            "CPU build",
        ),
        ("cuda>=8", ONE_OF_EIGHT, "1 usable cuda device", "the container or the driver offers fewer"),
        ("cuda>=2", real("t4", masks={"CUDA_VISIBLE_DEVICES": "3"}), "1 usable", 'CUDA_VISIBLE_DEVICES="3"'),
        ("cuda>=8", with_device(H100, "cuda", 2, problem="lost"), "7 usable", "cuda:2 is faulty"),
        ("cuda==2", H100, "8 usable", "larger runner"),
        ("cuda==0", broken(H100, "cuda"), "0 usable", "the probe crashed"),
        ("nvlink>=4", real("rtx3090x4-bridged"), "largest such group has 2", "bridge"),
        ("memory>=40GB", with_device(H100, "cuda", 7, memory_bytes=10**10), "10.0 GB", "other cards"),
        ("memory>=1GB", real("cpu"), "no accelerator", "wrong runner"),
        ("cpu", real("cpu", evidence="simulated"), "a simulated machine", "--hw-simulate"),
    ],
)
def test_a_breach_says_what_was_found_and_why(text, inventory, found, cause):
    (breach,) = breaches(parse_contract(text), inventory)
    assert breach.promised == text
    assert found in breach.found
    assert cause in breach.cause


@pytest.mark.parametrize(
    "text",
    [
        "",
        ",",
        "cuda>2",
        "cuda>=",
        "cuda>=0",
        "cuda>=-1",
        "cuda npu",
        "memory",
        "memory>=40",
        "memory==1GB",
        "nvlink==2",
        "nvlink>=1",
        "smoke>=1",
    ],
)
def test_refused(text):
    with pytest.raises(InputError):
        parse_contract(text)


@given(
    st.lists(st.tuples(st.sampled_from(["cuda", "npu"]), st.sampled_from([">=", "=="]), st.integers(1, 12)), min_size=1)
)
def test_counts_against_brute_force(terms):
    parsed = parse_contract(",".join("{} {} {}".format(*term) for term in terms))
    counts = {"cuda": 8, "npu": 0}
    unmet = [
        name
        for name, comparison, count in terms
        if counts[name] < count or (comparison == "==" and counts[name] > count)
    ]
    assert len(breaches(parsed, H100)) == len(unmet)
    assert set(expected_backends(parsed)) == {name for name, _, _ in terms}


@given(st.text(alphabet="cudanvlikmeorysGB>=<,. 0129²\n"))
def test_any_text_is_parsed_or_refused(text):
    with contextlib.suppress(InputError):
        assert all(term.amount >= 0 for term in parse_contract(text))
