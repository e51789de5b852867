import contextlib
import os
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import needs
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.words import format_size, parse_size
from pytest_hwmatrix._settings import Settings, resolve
from pytest_hwmatrix._simulate.request import parse_simulation
from pytest_hwmatrix._vendors.lookup import vendor_of
from pytest_hwmatrix._vendors.nvidia import cuda_visible

UNITS = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
UUIDS = ["GPU-aa01", "GPU-ab02", "GPU-c003", "GPU-d004"]


@given(st.integers(0, 10**6), st.sampled_from(list(UNITS)), st.sampled_from(["", " "]))
def test_sizes(number, unit, space):
    assert parse_size(f"{number}{space}{unit}") == number * UNITS[unit]
    assert parse_size(f"{number}.5{unit.lower()}") == (2 * number + 1) * UNITS[unit] // 2


@given(st.integers(0, 10**15))
def test_a_formatted_size_never_overstates(size):
    assert 0.9 * size <= parse_size(format_size(size)) <= size


@given(st.text(alphabet="0123456789.-eGMiB ²"))
def test_a_size_needs_a_unit(text):
    with contextlib.suppress(InputError):
        assert parse_size(text) >= 0
        assert text.strip().endswith("B")


@pytest.mark.parametrize(
    ("mask", "visible"),
    [
        *[(None, [0, 1, 2, 3]), ("", []), ("-1", []), ("2,1", [2, 1]), ("0,2,-1,1", [0, 2]), ("0,0", [])],
        *[(" 1, 0", [1, 0]), ("1gpu,2", [1, 2]), ("0,9,1", [0]), ("GPU-c,GPU-ab", [2, 1]), ("GPU-a", [])],
        *[("0,GPU-c", [0]), ("GPU-c, GPU-d", [2]), ("MIG-1234", [None])],
    ],
)
def test_cuda_masks(mask, visible):
    assert cuda_visible(mask, UUIDS) == visible


@needs("torch")
@given(
    st.lists(st.sampled_from(["0", "1", "2", "3", " 2", "+1", "1x", "-1", "", "x", "GPU-c"]), min_size=1, max_size=5)
)
def test_masks_of_indices_against_torchs_own_parser(entries):
    import torch

    mask = "3," + ",".join(entries)
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=mask):
        assert cuda_visible(mask, UUIDS) == torch.cuda._parse_visible_devices()


@given(st.text(max_size=12), st.sampled_from(["ASCEND_RT_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"]))
def test_no_mask_crashes(mask, variable):
    assert len(cuda_visible(mask, UUIDS)) <= len(mask)
    assert not vendor_of("npu").left_by_masks({variable: mask}, 0) or "GPU-" in mask or "MIG-" in mask


def test_the_flag_wins_and_then_the_variable():
    ini = {"hw_runner": "ini", "hw_only": "accelerator", "hw_backends": "cpu\nNPU, cuda", "hw_smoke": True}
    variables = {"HWMATRIX_RUNNER": "variable", "HWMATRIX_ONLY": "multi-device", "HWMATRIX_SMOKE": "0"}
    assert resolve({"hw_runner": "flag"}, variables, ini) == Settings(
        runner="flag", only="multi-device", backends=("cpu", "npu", "cuda")
    )


@pytest.mark.parametrize("name", ["ON_BROKEN", "PROBE_TIMEOUT", "TESTS_PER_DEVICE", "SMOKE"])
def test_a_bad_value_names_its_source(name):
    with pytest.raises(InputError, match=f"HWMATRIX_{name} should be .*; got '-3'"):
        resolve({}, {f"HWMATRIX_{name}": "-3"}, {})


def test_a_misnomer_for_a_simulation_gets_the_backend_that_was_meant(tmp_path):
    with pytest.raises(InputError, match="did you mean 'cuda'"):
        parse_simulation("gpu:2", tmp_path)
