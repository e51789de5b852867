import pytest

from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._select.numerics import parse_tolerances, pick_expected, tolerance_for

KEYS = ["default", "cuda", "cuda>=8.0", "cuda>=9.0", "cuda==10.*", "cuda==10.3", "rocm:gfx94*"]


@pytest.mark.parametrize(
    ("backend", "arch", "key"),
    [
        ("cpu", None, "default"),
        ("cuda", None, "cuda"),
        ("cuda", "7.5", "cuda"),
        ("cuda", "8.6", "cuda>=8.0"),
        ("cuda", "12.1", "cuda>=9.0"),
        ("cuda", "10.0", "cuda==10.*"),
        ("cuda", "10.3", "cuda==10.3"),
        ("rocm", "gfx942", "rocm:gfx94*"),
        ("rocm", "gfx90a", "default"),
    ],
)
def test_the_most_specific_entry_wins_in_any_order(backend, arch, key):
    for keys in (KEYS, KEYS[::-1]):
        assert pick_expected({each: each for each in keys}, backend, arch, ()) == key


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["npu"], r"needs an entry for cuda \(architecture 9.0\); found only 'npu'"),
        (["default", "cdua"], "did you mean 'cuda'"),
        (["default", "cuda 9"], "keys look like"),
        (["cuda>=8", "cuda<=10"], "equally well"),
    ],
)
def test_bad_entries(keys, words):
    with pytest.raises(InputError, match=words):
        pick_expected(dict.fromkeys(keys), "cuda", "9.0", ())


def test_the_most_specific_tolerance_wins_and_integers_stay_exact():
    lines = ["* * atol=1", "* fp16 atol=2", "NPU * atol = 3  # slow", "npu float16 rtol=0.1 atol=4", "# a comment"]
    tolerances = parse_tolerances(lines, ())
    asked = [("cpu", "float32"), ("cpu", "float16"), ("npu", "bfloat16"), ("npu", "float16")]
    assert [tolerance_for(tolerances, *each).atol for each in asked] == [1, 2, 3, 4]
    assert tolerance_for(tolerances, "npu", "int64") is None


@pytest.mark.parametrize(
    "line", ["npu float16", "nup * atol=1", "* flaot atol=1", "* * atol=-1", "* * tol=1", "* * atol=nan"]
)
def test_a_bad_tolerance_names_its_line(line):
    with pytest.raises(InputError, match="Each line is") as raised:
        parse_tolerances([line], ())
    assert repr(line) in str(raised.value)


@pytest.mark.parametrize(
    ("key", "advice"), [("cuda:sm_89", "write '8.9'"), ("cuda>=89", "write '>=8.9'"), ("cuda:RTX4090", "can't match")]
)
def test_a_key_that_could_only_fall_to_the_default_is_refused(key, advice):
    with pytest.raises(InputError, match=advice):
        pick_expected({key: 1, "default": 2}, "cpu", None, ())
