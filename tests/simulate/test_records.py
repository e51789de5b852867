"""What the shim is told about torch's operators."""

from pytest_hwmatrix._simulate.installed_torch import Record, parse_operators

LISTING = """
- func: add.Tensor(Tensor self, Tensor other) -> Tensor
  device_check: NoCheck   # TensorIterator
  structured_delegate: add.out
- func: add.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
  structured_inherits: TensorIteratorBase
  dispatch:
    CPU, CUDA,MTIA: add_out
- func: nonzero(Tensor self) -> Tensor
  dispatch: {CPU: nonzero_cpu}
  tags: [dynamic_output_shape, core]
- func: alias(Tensor(a) self) -> Tensor(a)
  tags: core
"""


def test_every_spelling_of_the_list_is_read():
    adds = Record(["CPU", "CUDA", "MTIA"], is_strict=False, is_view=False, waits=False)
    assert parse_operators(LISTING) == {
        "add.Tensor": adds,
        "add.out": adds,
        "nonzero": Record(["CPU"], is_strict=True, is_view=False, waits=True),
        "alias": Record([], is_strict=True, is_view=True, waits=False),
    }
