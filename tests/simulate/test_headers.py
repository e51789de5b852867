"""Where each kind of torch package keeps the headers that simulated devices need."""

import pytest


@pytest.mark.parametrize("place", ["torch/include", "prefix/include"], ids=["wheel", "conda"])
def test_the_headers_are_found(new_project, place):
    project = new_project()
    project.write("torch/__init__.py", "").write("torch/include/cpuinfo.h", "").write(f"{place}/ATen/ATen.h", "")
    code = (
        "import os, sys; from pytest_hwmatrix._simulate.installed_torch import torch_headers; "
        "sys.base_prefix = os.path.abspath('prefix'); print(torch_headers())"
    )
    assert project.python("-c", code).stdout == f"{project.folder / place}\n"
